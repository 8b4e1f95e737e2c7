package guest

import (
	"fmt"
	"io"
	"maps"
	"net"
	"net/netip"
	"time"

	"github.com/hutchbox/hutch/internal/guest/process"
	"github.com/hutchbox/hutch/internal/guestapi"
)

// maxErrorText keeps a reply within guestapi.MaxReply, however it is escaped.
const maxErrorText = 8 << 10

func (g *Guest) serveControl(listener net.Listener) error {
	for {
		conn, err := listener.Accept()
		if err != nil {
			return err
		}
		go g.answer(conn)
	}
}

// answer serves the calls on one control connection.
func (g *Guest) answer(conn net.Conn) {
	defer g.conns.forget(conn)
	defer conn.Close()
	for {
		var request guestapi.Request
		if guestapi.ReadMessage(conn, guestapi.MaxRequest, &request) != nil {
			return
		}
		var local net.Conn
		var session *process.Session
		var err error
		switch {
		case request.Op == guestapi.OpPing:
		case request.Op == guestapi.OpPrepare && request.Prepare != nil:
			err = g.prepare(*request.Prepare)
		case request.Op == guestapi.OpClaim && request.Claim != nil:
			g.conns.dropAllBut(conn)
			err = g.claim(*request.Claim)
		case request.Op == guestapi.OpDial:
			local, err = dialLoopback(request.Port)
		case request.Op == guestapi.OpConnect && request.Address != nil:
			local, err = connectTo(*request.Address)
		case request.Op == guestapi.OpSession && request.Session != nil:
			session, err = g.startSession(*request.Session)
		case request.Op == guestapi.OpForward:
			err = forward(request.Addr)
		default:
			err = fmt.Errorf("this guest does not know the call %q", request.Op)
		}

		reply := guestapi.Reply{Hello: guestapi.Hello{Protocol: guestapi.Protocol}}
		if err != nil {
			reply.Error = err.Error()
			reply.Error = reply.Error[:min(len(reply.Error), maxErrorText)]
		}
		err = guestapi.WriteMessage(conn, reply)
		if local != nil {
			join(conn, local)
			return
		}
		if session != nil {
			session.Serve(conn)
			return
		}
		if err != nil {
			return
		}
	}
}

// claim is on the path of every create. Without mounts it makes no system call.
func (g *Guest) claim(claim guestapi.Claim) error {
	env := make(map[string]string, len(claim.Env)+3)
	maps.Copy(env, claim.Env)
	env["E2B_SANDBOX"], env["E2B_SANDBOX_ID"], env["E2B_TEMPLATE_ID"] = "true", claim.SandboxID, claim.TemplateID
	g.defaults.SetSandboxEnv(env)
	if service := g.interpreter.Load(); service != nil {
		service.Claimed()
	}

	g.claiming.Lock()
	defer g.claiming.Unlock()
	return g.mounts.Set(claim.Mounts, func(dir string) error {
		caller, err := g.defaults.Caller("")
		if err != nil {
			return err
		}
		return caller.MakeDirs(dir)
	})
}

func dialLoopback(port uint16) (net.Conn, error) {
	if port != guestapi.ControlPort && port != guestapi.DaemonPort {
		dialer := net.Dialer{Timeout: 10 * time.Second, KeepAlive: -1}
		for _, addr := range []netip.Addr{netip.AddrFrom4([4]byte{127, 0, 0, 1}), netip.IPv6Loopback()} {
			conn, err := dialer.Dial("tcp", netip.AddrPortFrom(addr, port).String())
			if err != nil {
				continue
			}
			// Dialling a closed port can, by chance, connect a socket to itself.
			if conn.LocalAddr().String() != conn.RemoteAddr().String() {
				return conn, nil
			}
			_ = conn.Close()
		}
	}
	return nil, fmt.Errorf("nothing listens on port %d", port)
}

// join copies both ways, passing half-closes on, until both ends are done or one fails.
func join(host, local net.Conn) {
	defer local.Close()
	pass := func(to, from net.Conn) {
		err := pump(to, from)
		if half, ok := to.(interface{ CloseWrite() error }); err != nil || !ok || half.CloseWrite() != nil {
			_ = host.Close()
			_ = local.Close()
		}
	}
	done := make(chan struct{})
	go func() {
		defer close(done)
		pass(local, host)
	}()
	pass(host, local)
	<-done
}

// pump copies until the end of from. System calls and wake-ups are dear here, so
// while data comes fast it borrows a large buffer.
func pump(to io.Writer, from io.Reader) error {
	small := make([]byte, 16<<10)
	var large *[readAheadSize]byte
	for buffer := small; ; {
		n, err := from.Read(buffer)
		if n > 0 {
			if _, err := to.Write(buffer[:n]); err != nil {
				return err
			}
		}
		switch {
		case n >= len(small) && large == nil:
			large = readAheadBuffers.Get().(*[readAheadSize]byte)
			buffer = large[:]
		case n < len(small) && large != nil:
			readAheadBuffers.Put(large)
			large, buffer = nil, small
		}
		if err == io.EOF {
			return nil
		}
		if err != nil {
			return err
		}
	}
}
