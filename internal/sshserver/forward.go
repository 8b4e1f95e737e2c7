package sshserver

import (
	"context"
	"errors"
	"io"
	"math"
	"strconv"

	"golang.org/x/crypto/ssh"

	"github.com/hutchbox/hutch/internal/audit"
	"github.com/hutchbox/hutch/internal/guestapi"
)

// The channels behind -L, -D and -W.
const (
	tcpForward    = "direct-tcpip"
	socketForward = "direct-streamlocal@openssh.com"
)

// forward joins a channel to a connection that the guest makes. The host dials
// nothing, so a forward reaches only what the sandbox itself can.
func (c *Connection) forward(ctx, dialling context.Context, open ssh.NewChannel) {
	to, err := destination(open)
	if err != nil {
		_ = open.Reject(ssh.ConnectionFailed, err.Error())
		return
	}
	if to.Socket != "" {
		c.record(ctx, audit.Command, "forward", "path", to.Socket)
	} else {
		c.record(ctx, audit.Command, "forward", "host", to.Host, "port", strconv.Itoa(int(to.Port)))
	}
	guest, err := c.visit.Guest.ConnectTo(dialling, to)
	if err != nil {
		_ = open.Reject(ssh.ConnectionFailed, explain(err))
		return
	}
	defer guest.Close()
	defer context.AfterFunc(ctx, func() { _ = guest.Close() })()
	channel, requests, err := open.Accept()
	if err != nil {
		return
	}

	sent, received := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(sent)
		_, err := io.Copy(guest, channel)
		if half, ok := guest.(interface{ CloseWrite() error }); err == nil && ok {
			_ = half.CloseWrite()
		}
	}()
	go func() {
		defer close(received)
		if _, err := io.Copy(channel, guest); err == nil {
			_ = channel.CloseWrite()
			<-sent
		}
		if !c.isCut(ctx) {
			_ = channel.Close()
		}
	}()
	ssh.DiscardRequests(requests) // until the channel has closed
	awaitDrain(sent)
	_ = guest.Close()
	<-sent
	<-received
}

func destination(open ssh.NewChannel) (guestapi.Address, error) {
	if open.ChannelType() == socketForward {
		var request struct {
			Path string
			Rest []byte `ssh:"rest"`
		}
		if ssh.Unmarshal(open.ExtraData(), &request) != nil || request.Path == "" {
			return guestapi.Address{}, errors.New("a forward needs the path of a socket")
		}
		return guestapi.Address{Socket: request.Path}, nil
	}
	var request struct {
		Host string
		Port uint32
		Rest []byte `ssh:"rest"`
	}
	if ssh.Unmarshal(open.ExtraData(), &request) != nil || request.Host == "" || request.Port == 0 || request.Port > math.MaxUint16 {
		return guestapi.Address{}, errors.New("a forward needs a host, and a port from 1 to 65535")
	}
	return guestapi.Address{Host: request.Host, Port: uint16(request.Port)}, nil
}
