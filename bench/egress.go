package main

import (
	"bufio"
	"context"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"net/netip"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/pflag"

	"github.com/hutchbox/hutch/internal/audit"
	"github.com/hutchbox/hutch/internal/datadir"
	"github.com/hutchbox/hutch/internal/egress"
	"github.com/hutchbox/hutch/internal/egress/ca"
	"github.com/hutchbox/hutch/internal/guestapi"
	"github.com/hutchbox/hutch/internal/guestclient"
	"github.com/hutchbox/hutch/internal/link"
	"github.com/hutchbox/hutch/internal/netpolicy"
	"github.com/hutchbox/hutch/internal/runtime/gvisor"
	"github.com/hutchbox/hutch/internal/sandbox"
	"github.com/hutchbox/hutch/internal/skeleton"
	"github.com/hutchbox/hutch/internal/store"
	"github.com/hutchbox/hutch/test/harness"
)

func init() { groups["egress"] = benchEgress }

const (
	downloadSize = 128 << 20
	egressRounds = 5
)

var downloadBlock = make([]byte, 256<<10)

// benchEgress runs curl in one sandbox, and changes only what is behind its
// link. It puts the server's parts together itself, as no server leaves a link bare.
func benchEgress(b *bench) {
	ctx, host := context.Background(), harness.NewHost(b)
	data, err := datadir.Open(harness.NewData(b, false))
	b.must(err)
	public, err := ca.Open(harness.Dir(b))
	b.must(err)
	serveDownloads(b, host, public)
	gateway := openGateway(b, data, host, public)
	wire, guest := bootGuest(b, data, append(gateway.CA(), public.PEM()...))

	open, err := gateway.Open(ctx, "bench", "open", netpolicy.Spec{})
	b.must(err)
	inspected, err := gateway.Open(ctx, "bench", "inspected", netpolicy.Spec{AllowOut: []string{"mock.test"}, AllowInternet: new(false)})
	b.must(err)
	b.Cleanup(func() { _, _ = open.Close(), inspected.Close() })

	curl := func(behind link.Handler, args ...string) (times samples) {
		wire.SetHandler(behind)
		resolve := fmt.Sprintf("mock.test:%%d:%s", host.Addr)
		result, err := guest.Run(ctx, guestclient.Command{Dir: "/", Args: append([]string{
			"curl", "-fsS", "-o", "/dev/null", "-w", `%{time_total}\n`, "--resolve", fmt.Sprintf(resolve, 80), "--resolve", fmt.Sprintf(resolve, 443),
		}, args...)})
		b.must(err)
		if result.ExitCode != 0 {
			b.Fatalf("curl %v: %s", args, result.Stderr)
		}
		for field := range strings.FieldsSeq(string(result.Stdout)) {
			seconds, err := time.ParseDuration(field + "s")
			b.must(err)
			times = append(times, seconds)
		}
		return times
	}
	// pair alternates between the two, so that a change of load falls on both.
	pair := func(first, second link.Handler, args ...string) (firsts, seconds samples) {
		for range egressRounds {
			firsts, seconds = append(firsts, curl(first, args...)...), append(seconds, curl(second, args...)...)
		}
		return firsts, seconds
	}

	for _, version := range []struct{ flag, name string }{{"--http1.1", "HTTP/1.1"}, {"--http2", "HTTP/2"}} {
		times, baseline := pair(inspected, open, version.flag, "https://mock.test/small?[1-100]")
		added := times.median() - baseline.median()
		b.print(row{"an inspected keep-alive request, " + version.name, times, "open policy", baseline, "+" + millis(added), "at most +1 ms", added <= time.Millisecond})
		times, baseline = pair(inspected, open, version.flag, "https://mock.test/large")
		b.compareSpeed("an inspected download, "+version.name, times, "open policy", baseline, 0.5)
	}
	times, baseline := pair(open, bareLink{}, "http://mock.test/large")
	b.compareSpeed("an open-policy download", times, "the bare link", baseline, 0.7)
}

func (b *bench) compareSpeed(name string, times samples, against string, baseline samples, atLeast float64) {
	ratio := baseline.median().Seconds() / times.median().Seconds()
	result := fmt.Sprintf("%.2f x, %.0f MiB/s", ratio, downloadSize/(1<<20)/times.median().Seconds())
	b.print(row{name, times, against, baseline, result, fmt.Sprintf("at least %g x the speed", atLeast), ratio >= atLeast})
}

func serveDownloads(b *bench, host *harness.Host, public *ca.Authority) {
	certificate, err := public.Issue("mock.test", time.Now())
	b.must(err)
	handler := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path != "/large" {
			_, _ = w.Write(downloadBlock[:100])
			return
		}
		w.Header().Set("Content-Length", strconv.Itoa(downloadSize))
		for range downloadSize / len(downloadBlock) {
			_, _ = w.Write(downloadBlock)
		}
	})
	plain, secure := host.Listen(b, 80), host.Listen(b, 443)
	go func() { _ = http.Serve(plain, handler) }()
	go func() {
		_ = (&http.Server{Handler: handler, TLSConfig: &tls.Config{Certificates: []tls.Certificate{*certificate}}}).ServeTLS(secure, "", "")
	}()
}

// bareLink answers a download from memory, with no gateway and no socket.
type bareLink struct{}

func (bareLink) UDP(netip.AddrPort) func(context.Context, net.Conn) { return nil }

func (bareLink) TCP(ctx context.Context, flow *link.TCPFlow) {
	conn, err := flow.Accept(ctx)
	if err != nil {
		return
	}
	_, _ = http.ReadRequest(bufio.NewReader(conn))
	fmt.Fprintf(conn, "HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n", downloadSize)
	for range downloadSize / len(downloadBlock) {
		_, _ = conn.Write(downloadBlock)
	}
}

// openGateway has the real audit log and database behind it.
func openGateway(b *bench, data datadir.Dir, host *harness.Host, public *ca.Authority) *egress.Gateway {
	database, err := store.Open(context.Background(), data.Database())
	b.must(err)
	b.Cleanup(func() { _ = database.Close() })
	var defaults audit.Settings
	defaults.Flags(new(pflag.FlagSet))
	log := audit.Open(database, defaults)
	b.Cleanup(func() { _ = log.Close() })
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(public.PEM())
	gateway, err := egress.New(egress.Config{
		Settings: egress.Settings{AllowPrivate: []string{host.Addr.String()}, Hosts: []string{"mock.test=" + host.Addr.String()}},
		Keys:     data.Keys(), Audit: log, Store: database, Roots: roots,
	})
	b.must(err)
	return gateway
}

func bootGuest(b *bench, data datadir.Dir, trusted []byte) (*link.Link, *guestclient.Client) {
	ctx := context.Background()
	images, _ := filepath.Glob(filepath.Join(data.Images(), "*.erofs"))
	runtime, err := gvisor.Open(ctx, gvisor.Options{
		Data: data, Live: data.Live(), Settings: gvisor.Settings{Programs: harness.Program("")}, Log: slog.Default(),
	})
	b.must(err)
	b.Cleanup(func() { _ = runtime.Close() })
	limits := sandbox.Limits{CPUs: 2, Memory: 1 << 30, Disk: 1 << 30, Processes: 256}
	machine, err := runtime.Start(ctx, sandbox.MachineSpec{ID: "egress", Root: sandbox.Root{Image: filepath.Base(images[0])}, Limits: limits})
	b.must(err)
	b.Cleanup(func() { _ = machine.Destroy(ctx) })
	file, err := machine.Wire(ctx)
	b.must(err)
	wire, err := link.New(file)
	b.must(err)
	b.Cleanup(func() { _ = wire.Close() })
	guest := guestclient.New(wire.Dial)
	b.must(guest.Ping(ctx))
	b.must(guest.Prepare(ctx, guestapi.Prepare{
		CA: trusted, User: skeleton.User, Env: map[string]string{"PATH": skeleton.Path}, Memory: limits.Memory, Processes: limits.Processes,
	}))
	b.must(guest.Claim(ctx, guestapi.Claim{SandboxID: "egress", TemplateID: "base"}))
	return wire, guest
}
