// Package guest is the first process of a sandbox.
package guest

import (
	"fmt"
	"net"

	"github.com/hutchbox/hutch/internal/guestapi"
)

// Main serves the control port.
func Main() error {
	listener, err := net.Listen("tcp4", fmt.Sprint(":", guestapi.ControlPort))
	if err != nil {
		return err
	}
	for {
		conn, err := listener.Accept()
		if err != nil {
			return err
		}
		go func() {
			defer conn.Close()
			for guestapi.ReadMessage(conn, guestapi.MaxRequest, &guestapi.Request{}) == nil {
				_ = guestapi.WriteMessage(conn, guestapi.Reply{Hello: guestapi.Hello{Protocol: guestapi.Protocol}})
			}
		}()
	}
}
