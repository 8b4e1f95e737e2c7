package wire

import (
	"fmt"
	"math/rand/v2"
	"net/netip"

	"gvisor.dev/gvisor/pkg/tcpip"
	"gvisor.dev/gvisor/pkg/tcpip/header"
	"gvisor.dev/gvisor/pkg/tcpip/network/ipv4"
	"gvisor.dev/gvisor/pkg/tcpip/stack"
	"gvisor.dev/gvisor/pkg/tcpip/transport/tcp"
	"gvisor.dev/gvisor/pkg/tcpip/transport/udp"
)

// NIC is the id of the one interface of a stack made by NewStack.
const NIC tcpip.NICID = 1

// NewStack returns a TCP and UDP stack at addr whose default route is e.
// Destroying the stack closes e, and so does failure.
func NewStack(e *Endpoint, addr netip.Addr) (*stack.Stack, error) {
	s := stack.New(stack.Options{
		NetworkProtocols:   []stack.NetworkProtocolFactory{ipv4.NewProtocol},
		TransportProtocols: []stack.TransportProtocolFactory{tcp.NewProtocol, udp.NewProtocol},
		RandSource:         sharedRandom{},
	})
	err := s.CreateNIC(NIC, e)
	if err == nil {
		err = s.AddProtocolAddress(NIC, tcpip.ProtocolAddress{
			Protocol:          ipv4.ProtocolNumber,
			AddressWithPrefix: tcpip.AddrFrom4(addr.As4()).WithPrefix(),
		}, stack.AddressProperties{})
	}
	if err != nil {
		s.Destroy()
		e.Close()
		return nil, fmt.Errorf("set up the network stack: %s", err)
	}
	s.SetRouteTable([]tcpip.Route{{Destination: header.IPv4EmptySubnet, NIC: NIC}})
	return s, nil
}

// Address converts an IPv4 address and port to the stack's form.
func Address(addr netip.AddrPort) tcpip.FullAddress {
	return tcpip.FullAddress{NIC: NIC, Addr: tcpip.AddrFrom4(addr.Addr().As4()), Port: addr.Port()}
}

// sharedRandom spares each stack the 5 KB and the seeding of a source of its own.
type sharedRandom struct{}

func (sharedRandom) Int63() int64 { return rand.Int64() }
func (sharedRandom) Seed(int64)   {}
