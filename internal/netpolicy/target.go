package netpolicy

// Protocol is how much the gateway knows of a flow.
type Protocol string

// The protocols.
const (
	// HTTP and HTTPS are read request by request.
	HTTP  Protocol = "http"
	HTTPS Protocol = "https"
	// TLS names its host in the handshake and is then relayed unread.
	TLS Protocol = "tls"
	// TCP and UDP are relayed unread.
	TCP Protocol = "tcp"
	UDP Protocol = "udp"
)

// Target is where a guest wants to go.
type Target struct {
	Host
	Port     uint16
	Protocol Protocol
	// Method and Path, which is escaped as it will be sent, describe one
	// request. Without them the Target stands for a connection, which matches
	// a rule if any request could.
	Method, Path string
}

// Connection returns t without its request.
func (t Target) Connection() Target {
	t.Method, t.Path = "", ""
	return t
}

// As returns t's connection under another protocol.
func (t Target) As(protocol Protocol) Target {
	return Target{Host: t.Host, Port: t.Port, Protocol: protocol}
}

func (t Target) String() string { return t.WithPort(t.Port) }

// Entry returns the simplest allow entry that covers t.
func (t Target) Entry() string {
	if !t.Name.IsZero() && t.Protocol != TCP && t.Protocol != UDP && isWebPort(t.Port) {
		return t.Name.String()
	}
	return t.String()
}

func isWebPort(port uint16) bool { return port == 80 || port == 443 }
