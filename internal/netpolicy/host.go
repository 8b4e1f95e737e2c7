package netpolicy

import (
	"errors"
	"net"
	"net/netip"
	"strconv"
	"strings"

	"golang.org/x/net/idna"
)

// Name is a host name in its one form: lower-case ASCII with no final dot.
// Only ParseName makes one; the zero value is no name.
type Name struct{ text string }

func (n Name) String() string { return n.text }

// IsZero reports whether n is no name.
func (n Name) IsZero() bool { return n.text == "" }

// ParseName reads a name as it appears in DNS, TLS or HTTP.
func ParseName(text string) (Name, error) {
	text = strings.TrimSuffix(text, ".")
	if text == "" || len(text) > 253 {
		return Name{}, errors.New("a host name has 1 to 253 characters")
	}
	if strings.ContainsFunc(text, func(r rune) bool { return r != '.' && !isWordChar(r) }) {
		return Name{}, errors.New("a host name has only letters, digits, dots, hyphens and underscores")
	}
	text = strings.ToLower(text)
	var last string
	for last = range strings.SplitSeq(text, ".") {
		if last == "" || len(last) > 63 {
			return Name{}, errors.New("each part of a host name has 1 to 63 characters")
		}
	}
	// Some resolvers read 2130706433, 0x7f.1 and 0177.0.0.1 as addresses.
	hex, isHex := strings.CutPrefix(last, "0x")
	if strings.Trim(last, "0123456789") == "" || isHex && strings.Trim(hex, "0123456789abcdef") == "" {
		return Name{}, errors.New("write an IPv4 address as four plain numbers, such as 203.0.113.7")
	}
	return Name{text}, nil
}

func isWordChar(r rune) bool {
	return 'a' <= r && r <= 'z' || 'A' <= r && r <= 'Z' || '0' <= r && r <= '9' || r == '-' || r == '_'
}

var typedNames = idna.New(idna.MapForLookup(), idna.BidiRule(), idna.StrictDomainName(false), idna.CheckHyphens(false))

// ParseTypedName reads a name as a person types it, in any script.
func ParseTypedName(text string) (Name, error) {
	text = strings.TrimSpace(text)
	if strings.ContainsFunc(text, func(r rune) bool { return r > 0x7f }) {
		ascii, err := typedNames.ToASCII(text)
		if err != nil {
			return Name{}, errors.New("it is not a valid international name; give its xn-- form")
		}
		text = ascii
	}
	return ParseName(text)
}

// Host is a name or an address, never both.
type Host struct {
	Name Name
	Addr netip.Addr
}

// ParseHost reads a name, or an address without brackets or zone.
func ParseHost(text string) (Host, error) {
	if addr, err := netip.ParseAddr(text); err == nil {
		if addr.Zone() != "" {
			return Host{}, errors.New("an address may not have a zone")
		}
		return Host{Addr: addr.Unmap()}, nil
	}
	name, err := ParseName(text)
	return Host{Name: name}, err
}

// ParseAuthority reads "host" or "host:port", with an IPv6 address in
// brackets. The port is 0 if there is none.
func ParseAuthority(text string) (Host, uint16, error) {
	text, port, err := cutPort(text)
	if err != nil {
		return Host{}, 0, err
	}
	inner, bracketed := unbracket(text)
	if bracketed != strings.Contains(inner, ":") {
		return Host{}, 0, errors.New("brackets go around an IPv6 address and nothing else")
	}
	host, err := ParseHost(inner)
	return host, port, err
}

// cutPort takes a final ":port" off text. A bare IPv6 address has none.
func cutPort(text string) (rest string, port uint16, err error) {
	at := strings.LastIndexByte(text, ':')
	if at < 0 {
		return text, 0, nil
	}
	rest = text[:at]
	if strings.Contains(rest, ":") && !strings.ContainsAny(rest, "]/") {
		return text, 0, nil
	}
	n, err := strconv.ParseUint(text[at+1:], 10, 16)
	if err != nil || n == 0 {
		return "", 0, errors.New("a port is a number from 1 to 65535")
	}
	return rest, uint16(n), nil
}

func unbracket(text string) (string, bool) {
	if len(text) > 2 && text[0] == '[' && text[len(text)-1] == ']' {
		return text[1 : len(text)-1], true
	}
	return text, false
}

func (h Host) String() string {
	if h.Addr.IsValid() {
		return h.Addr.String()
	}
	return h.Name.String()
}

// Localhost is the name of the loopback addresses.
var Localhost = Name{"localhost"}

// IsLoopback reports whether h is Localhost or a loopback address.
func (h Host) IsLoopback() bool { return h.Name == Localhost || h.Addr.IsLoopback() }

// WithPort returns "host:port".
func (h Host) WithPort(port uint16) string {
	return net.JoinHostPort(h.String(), strconv.Itoa(int(port)))
}
