package api

import (
	"net"
	"net/http"

	"github.com/coder/websocket"
	"golang.org/x/net/http/httpguts"

	"github.com/hutchbox/hutch/internal/apiv1"
	"github.com/hutchbox/hutch/internal/sshserver"
	"github.com/hutchbox/hutch/internal/sshserver/hostkey"
)

func (s *server) sshHostKey(*call) (reply, error) {
	key, err := s.SSH.HostKey()
	if err != nil {
		return reply{}, err
	}
	return success(apiv1.SSHHostKey{PublicKey: hostkey.Text(key)}), nil
}

// ssh carries an SSH connection in a WebSocket, which proxies know how to pass,
// and whose last frame can say why the server ended it.
func (s *server) ssh(c *call) (reply, error) {
	box, err := s.live(c)
	if err != nil {
		return reply{}, err
	}
	if !httpguts.HeaderValuesContainsToken(c.r.Header["Upgrade"], "websocket") {
		c.w.Header().Set("Upgrade", "websocket")
		return reply{}, refusal{status: http.StatusUpgradeRequired,
			message: "this route takes a WebSocket; use `hutch ssh-config`, and let any proxy in front pass the Upgrade header"}
	}
	client, _, _ := net.SplitHostPort(c.r.RemoteAddr)
	connection, err := s.SSH.Admit(c.ctx, box, sshserver.Caller{Client: client, Dir: c.r.URL.Query().Get("workdir")})
	if err != nil {
		return reply{}, err
	}
	defer connection.Close()

	c.streaming = true
	// Package ingress has checked the origin.
	socket, err := websocket.Accept(c.w, c.r, &websocket.AcceptOptions{InsecureSkipVerify: true})
	if err != nil {
		return reply{}, nil // Accept has answered
	}
	defer func() { _ = socket.CloseNow() }()
	ctx, cancel := s.whileWelcome(c)
	defer cancel()
	connection.Serve(ctx, websocket.NetConn(c.ctx, socket, websocket.MessageBinary), func(reason string) {
		_ = socket.Close(websocket.StatusPolicyViolation, reason)
	})
	return reply{}, nil
}
