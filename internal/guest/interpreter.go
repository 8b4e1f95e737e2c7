package guest

import (
	"net"
	"net/http"
	"net/netip"
	"path/filepath"

	"github.com/hutchbox/hutch/internal/guest/interpreter"
	"github.com/hutchbox/hutch/internal/guestapi"
)

// startInterpreter serves the code interpreter once its Python kernel is warm.
func (g *Guest) startInterpreter() error {
	service, err := interpreter.Start(g.table, g.defaults, filepath.Join(string(g.root), "run/hutch-interpreter"))
	if err != nil {
		return err
	}
	listener, err := listen(guestapi.InterpreterPort)
	if err != nil {
		return err
	}
	g.interpreter.Store(service)
	api := service.Handler()
	server := &http.Server{
		// Kernels run as root, so a process in the sandbox may only ask after their health.
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if peer, err := netip.ParseAddrPort(r.RemoteAddr); err != nil || peer.Addr().Unmap() != g.conns.host {
				w.Header().Set("Connection", "close")
				if r.URL.Path != "/health" {
					http.Error(w, "the code interpreter answers only callers outside the sandbox", http.StatusForbidden)
					return
				}
			}
			api.ServeHTTP(w, r)
		}),
		ConnState: func(conn net.Conn, state http.ConnState) {
			switch state {
			case http.StateNew:
				g.conns.admit(conn)
			case http.StateClosed:
				g.conns.forget(conn)
			default:
			}
		},
	}
	go func() { _ = server.Serve(listener) }()
	return nil
}
