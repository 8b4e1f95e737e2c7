package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/sync/errgroup"

	"github.com/hutchbox/hutch/internal/egress"
	"github.com/hutchbox/hutch/internal/guestapi"
	"github.com/hutchbox/hutch/internal/netpolicy"
)

// maxPublishedConns bounds the connections to one port. More wait to be accepted.
const maxPublishedConns = 256

// publisher leads ports of this machine into a run's sandbox.
type publisher struct {
	flags []string
	ports []publishedPort
}

type publishedPort struct {
	*net.TCPListener
	guest uint16
}

func (pub *publisher) add(cmd *cobra.Command) {
	cmd.Flags().StringSliceVarP(&pub.flags, "publish", "p", nil,
		"show the sandbox's PORT here, on loopback unless you give an address: `[[ADDRESS:]HOSTPORT:]PORT` (repeatable)")
}

func parsePublished(text string) (host netip.AddrPort, guest uint16, err error) {
	outer, inner := "", strings.TrimSuffix(strings.TrimSpace(text), "/tcp")
	if at := strings.LastIndexByte(inner, ':'); at >= 0 {
		outer, inner = inner[:at], inner[at+1:]
	} else {
		outer = inner
	}
	if outer = strings.TrimPrefix(outer, "localhost:"); !strings.Contains(outer, ":") {
		outer = "127.0.0.1:" + outer
	}
	host, hostErr := netip.ParseAddrPort(outer)
	port, portErr := strconv.ParseUint(inner, 10, 16)
	switch {
	case hostErr != nil || portErr != nil || port == 0:
		return host, 0, usagef("-p %q: write a TCP port as 3000, 8080:3000 or 0.0.0.0:8080:3000; 0:3000 takes any free one", text)
	case port == guestapi.ControlPort || port == guestapi.DaemonPort:
		return host, 0, usagef("-p %q: hutch itself uses port %d in the sandbox; choose another", text, port)
	}
	return host, uint16(port), nil
}

// listen takes the ports, so that one in use is known before anything starts.
// The caller closes them, also on error.
func (pub *publisher) listen(p *runPlan) error {
	for _, text := range pub.flags {
		host, guest, err := parsePublished(text)
		if err != nil {
			return err
		}
		if slices.ContainsFunc(p.options.Settings.Egress.Sites, func(s egress.Site) bool { return s.IsLoopback() && s.Port == guest }) {
			return usagef("-p %q: port %d in the sandbox leads to this machine's, since it is allowed; choose another", text, guest)
		}
		network := "tcp"
		if host.Addr().Is4() {
			network = "tcp4"
		}
		listener, err := net.ListenTCP(network, net.TCPAddrFromAddrPort(host))
		if err != nil {
			return fmt.Errorf("-p %q: %w; choose another port here, as in -p 0:%d", text, errors.Unwrap(err), guest)
		}
		pub.ports = append(pub.ports, publishedPort{listener, guest})
		reach := ""
		if !(netpolicy.Host{Addr: host.Addr()}).IsLoopback() {
			reach = ", which other machines can reach"
		}
		p.note("the sandbox's port %d is at %s%s", guest, listener.Addr(), reach)
	}
	return nil
}

// serve goes on until close. The connections end with the sandbox.
func (pub *publisher) serve(ctx context.Context, box *privateSandbox) {
	for _, port := range pub.ports {
		go func() {
			var conns errgroup.Group
			conns.SetLimit(maxPublishedConns)
			for {
				outer, err := port.AcceptTCP()
				if errors.Is(err, net.ErrClosed) {
					return
				} else if err != nil {
					time.Sleep(10 * time.Millisecond) // out of descriptors
					continue
				}
				conns.Go(func() error {
					defer outer.Close()
					inner, err := box.server.DialPort(ctx, box.ID, port.guest)
					if err != nil {
						return outer.SetLinger(0)
					}
					defer inner.Close()
					return joinConns(outer, inner)
				})
			}
		}()
	}
}

func (pub *publisher) close() {
	for _, port := range pub.ports {
		_ = port.Close()
	}
}

// joinConns copies both ways, passing half-closes on, until both end or one fails.
func joinConns(a, b net.Conn) error {
	var both errgroup.Group
	for _, ends := range [][2]net.Conn{{a, b}, {b, a}} {
		both.Go(func() error {
			_, err := io.Copy(ends[0], ends[1])
			if half, ok := ends[0].(interface{ CloseWrite() error }); err == nil && ok {
				err = half.CloseWrite()
			}
			if err != nil {
				_, _ = a.Close(), b.Close()
			}
			return err
		})
	}
	return both.Wait()
}
