// Package guestapi is what the host and hutch-guest agree on: addresses, paths
// and the control protocol. It imports only the standard library.
package guestapi

import "net/netip"

// Every sandbox has the same addresses; its identity is its wire.
var (
	// Subnet is the guest's link. It lies in the range set aside for
	// benchmarks, so it shadows no network that a user wants to reach.
	Subnet = netip.MustParsePrefix("198.19.255.252/30")
	// GatewayAddr is the host end: the default route and the DNS server.
	GatewayAddr = netip.MustParseAddr("198.19.255.253")
	// GuestAddr is the guest's NIC.
	GuestAddr = netip.MustParseAddr("198.19.255.254")
)

// MTU is the wire's largest IP packet.
const MTU = 65520

// The ports that hutch-guest serves. It answers only connections from GatewayAddr.
const (
	// ControlPort serves the host's lifecycle calls. No caller can reach it.
	ControlPort = 49982
	// DaemonPort serves the E2B process and file API.
	DaemonPort = 49983
	// InterpreterPort serves the code interpreter.
	InterpreterPort = 49999
)

// Paths inside every guest.
const (
	// Program is hutch-guest, on a read-only mount of its own.
	Program = "/.hutch/bin/hutch-guest"
	// SharesDir is the one mount through which volumes and host directories arrive.
	SharesDir = "/.hutch/shares"
)

// DaemonVersion is the envd version that hutch reports. SDKs gate features on it.
const DaemonVersion = "0.6.13"

// SharedKernel is hutch-guest's first argument in a container.
const SharedKernel = "shared-kernel"
