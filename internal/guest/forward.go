package guest

import (
	"net"
	"net/netip"
	"time"

	"github.com/hutchbox/hutch/internal/guestapi"
)

// forward leads addr to the gateway, for as long as the guest lives. It grants
// nothing: any process could dial the gateway itself, which decides.
func forward(addr netip.AddrPort) error {
	listener, err := net.ListenTCP("tcp", net.TCPAddrFromAddrPort(addr))
	if err != nil {
		return err
	}
	gateway := net.TCPAddrFromAddrPort(netip.AddrPortFrom(guestapi.GatewayAddr, addr.Port()))
	go func() {
		for {
			local, err := listener.AcceptTCP()
			if err != nil {
				time.Sleep(10 * time.Millisecond) // out of descriptors
				continue
			}
			go func() {
				host, err := net.DialTCP("tcp4", nil, gateway)
				if err != nil {
					_ = local.SetLinger(0)
					_ = local.Close()
					return
				}
				defer host.Close()
				join(host, local)
			}()
		}
	}()
	return nil
}
