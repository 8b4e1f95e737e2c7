package netpolicy

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strconv"
	"strings"
)

const maxRuleLength = 1024

// Rule is one parsed entry: addresses or names, perhaps narrowed to a port and
// to some requests.
type Rule struct {
	prefix netip.Prefix
	// name with wildcard covers what lies under it; wildcard alone, every name.
	name     Name
	wildcard bool

	port    uint16   // 0: any for addresses, 80 and 443 for names
	scheme  Protocol // HTTP, HTTPS or either
	methods []string // any, if empty
	path    string   // any, if empty
}

// ParseRule reads an entry in one of these forms:
//
//	203.0.113.7   203.0.113.0/24   203.0.113.0/24:5432   [2001:db8::1]:22
//	example.com   *.example.com    *                     HTTP and HTTPS on 80 and 443
//	example.com:22                                       any TCP on that port
//	https://example.com:8443                             that scheme and port only
//	GET|HEAD example.com/docs/*                          those requests only
//	GET http://203.0.113.7:8081/*                        the same, at one address
//
// Its error names the entry and the right form.
func ParseRule(text string) (Rule, error) {
	rule, err := parseRule(strings.TrimSpace(text))
	if err != nil {
		return Rule{}, fmt.Errorf("%s: %w", quote(hideUserinfo(text)), err)
	}
	return rule, nil
}

// hideUserinfo keeps the password of a pasted URL out of an error.
func hideUserinfo(text string) string {
	if at := strings.LastIndexByte(text, '@'); at >= 0 {
		return "..." + text[at:]
	}
	return text
}

func parseRule(text string) (r Rule, err error) {
	fields := strings.Fields(text)
	switch {
	case len(text) > maxRuleLength:
		return r, fmt.Errorf("an entry has at most %d characters", maxRuleLength)
	case len(fields) == 0:
		return r, errors.New("the entry is empty; write a host, such as example.com")
	case len(fields) > 2:
		return r, errors.New("give one host in each entry, or methods and one host, such as GET|HEAD example.com/docs/*")
	case len(fields) == 2:
		if r.methods, err = parseMethods(fields[0]); err != nil {
			return r, err
		}
		text = fields[1]
	}
	stated := len(fields) == 2

	if scheme, rest, found := strings.Cut(text, "://"); found {
		text = rest
		switch r.scheme = Protocol(strings.ToLower(scheme)); r.scheme {
		case HTTP, HTTPS:
		default:
			return r, errors.New("only http:// and https:// can begin an entry; for other protocols write host:port, such as example.com:22")
		}
	}
	authority, path := splitPath(text)
	if strings.Contains(authority, "@") {
		return r, errors.New("leave out the user name, and write host or host:port")
	}
	if err := r.parseAuthority(authority); err != nil {
		return r, err
	}
	if r.port == 0 {
		r.port = r.scheme.defaultPort()
	}
	if path != "" && (stated || path != "/") {
		if !stated && !strings.HasSuffix(path, "/*") {
			return r, fmt.Errorf("write %s for the whole host, or put methods first, as in GET example.com/page, to allow only that path", quote(authority))
		}
		if r.path, err = parsePathPattern(path); err != nil {
			return r, err
		}
	}
	switch {
	case r.named():
	case !r.Scoped():
		r.scheme = ""
	case r.scheme == "" || !r.prefix.IsSingleIP():
		return r, errors.New("methods and paths need a host name, or one address after http:// or https://")
	}
	return r, nil
}

func (p Protocol) defaultPort() uint16 {
	switch p {
	case HTTP:
		return 80
	case HTTPS:
		return 443
	default:
		return 0
	}
}

func parseMethods(text string) ([]string, error) {
	if text == "*" {
		return nil, nil
	}
	methods := strings.Split(strings.ReplaceAll(strings.ToUpper(text), ",", "|"), "|")
	for _, method := range methods {
		if method == "" || strings.ContainsFunc(method, func(r rune) bool { return r < 'A' || r > 'Z' }) {
			return nil, errors.New("give one host in each entry; only methods, such as GET|HEAD, may come before it")
		}
	}
	slices.Sort(methods)
	return slices.Compact(methods), nil
}

// splitPath cuts text before its path. A CIDR's length is no path.
func splitPath(text string) (authority, path string) {
	at := strings.IndexByte(text, '/')
	if at < 0 {
		return text, ""
	}
	_, err := netip.ParseAddr(strings.TrimPrefix(text[:at], "["))
	if err == nil && at+1 < len(text) && '0' <= text[at+1] && text[at+1] <= '9' {
		return text, ""
	}
	return text[:at], text[at:]
}

func (r *Rule) parseAuthority(text string) (err error) {
	if text, r.port, err = cutPort(text); err != nil {
		return err
	}
	inner, _ := unbracket(text)
	if strings.Contains(inner, "/") {
		prefix, err := netip.ParsePrefix(inner)
		if err != nil {
			return errors.New("write a CIDR as an address and a length, such as 203.0.113.0/24")
		}
		if prefix.Addr().Is4In6() && prefix.Bits() >= 96 {
			prefix = netip.PrefixFrom(prefix.Addr().Unmap(), prefix.Bits()-96)
		}
		r.prefix = prefix.Masked()
		return nil
	}
	if _, err := netip.ParseAddr(inner); err == nil {
		host, err := ParseHost(inner)
		r.prefix = netip.PrefixFrom(host.Addr, host.Addr.BitLen())
		return err
	}
	if text == "*" {
		r.wildcard = true
		return nil
	}
	text, r.wildcard = strings.CutPrefix(text, "*.")
	if strings.Contains(text, "*") || strings.HasPrefix(text, ".") {
		return errors.New("a wildcard stands first and alone, as in *.example.com")
	}
	r.name, err = ParseTypedName(text)
	return err
}

// String returns the entry in a form that parses to the same Rule.
func (r Rule) String() string {
	var text strings.Builder
	switch {
	case len(r.methods) > 0:
		text.WriteString(strings.Join(r.methods, "|") + " ")
	case r.path != "":
		text.WriteString("* ")
	}
	if r.scheme != "" {
		text.WriteString(string(r.scheme) + "://")
	}
	text.WriteString(r.host())
	if r.port != r.scheme.defaultPort() {
		text.WriteString(":" + strconv.Itoa(int(r.port)))
	}
	return text.String() + r.path
}

func (r Rule) host() string {
	switch {
	case r.prefix.IsSingleIP() && r.prefix.Addr().Is6() && r.port != 0:
		return "[" + r.prefix.Addr().String() + "]"
	case r.prefix.IsSingleIP():
		return r.prefix.Addr().String()
	case r.prefix.IsValid():
		return r.prefix.String()
	case r.wildcard:
		return strings.TrimSuffix("*."+r.name.text, ".")
	default:
		return r.name.text
	}
}

func (r Rule) named() bool { return !r.prefix.IsValid() }

// Scoped reports whether r covers only some methods or paths.
func (r Rule) Scoped() bool { return len(r.methods) > 0 || r.path != "" }

// readsAddress reports whether r is about the HTTP requests to one address.
func (r Rule) readsAddress() bool { return !r.named() && r.scheme != "" }

func (r Rule) beyondAddresses() bool { return r.named() || r.Scoped() }

// Endpoint returns the one name or address that r is about, and its port or 0.
// The host is zero for a wildcard or a range.
func (r Rule) Endpoint() (host Host, port uint16) {
	if r.prefix.IsSingleIP() {
		host.Addr = r.prefix.Addr()
	} else if !r.wildcard {
		host.Name = r.name
	}
	return host, r.port
}

// raw reports whether r, a name rule, allows traffic that cannot be read.
func (r Rule) raw() bool { return r.port != 0 && r.scheme == "" && !r.Scoped() }

// coversHost matches whole labels, and a wildcard leaves out the bare domain.
func (r Rule) coversHost(h Host) bool {
	switch {
	case !r.named():
		return r.prefix.Contains(h.Addr.Unmap())
	case h.Name.IsZero():
		return false
	case !r.wildcard:
		return r.name == h.Name
	}
	rest, found := strings.CutSuffix(h.Name.text, r.name.text)
	return r.name.IsZero() || found && strings.HasSuffix(rest, ".")
}

// coversEndpoint matches the host and port, taking no port to mean any.
func (r Rule) coversEndpoint(t Target) bool {
	return r.coversHost(t.Host) && (r.port == 0 || r.port == t.Port)
}

// allows reports whether r, as an allow entry, covers t. Passthrough says that
// t's host may use a name rule without being read.
func (r Rule) allows(t Target, passthrough bool) bool {
	if !r.coversEndpoint(t) {
		return false
	}
	if !r.named() && !r.readsAddress() {
		return true
	}
	if r.port == 0 && !isWebPort(t.Port) {
		return false
	}
	switch t.Protocol {
	case HTTP, HTTPS:
		return (r.scheme == "" || r.scheme == t.Protocol) && r.coversRequest(t)
	case TLS:
		return r.raw() || passthrough && r.scheme != HTTP && !r.Scoped()
	case TCP:
		return r.raw()
	default:
		return false
	}
}

func (r Rule) coversRequest(t Target) bool {
	if t.Method == "" {
		return true
	}
	return (len(r.methods) == 0 || slices.Contains(r.methods, t.Method)) && (r.path == "" || matchPath(r.path, t.Path))
}

// overlaps reports whether some name is covered by both name rules.
func (r Rule) overlaps(other Rule) bool {
	if r.port != 0 && other.port != 0 && r.port != other.port {
		return false
	}
	return r.name == other.name && r.wildcard == other.wildcard ||
		r.wildcard && r.coversHost(Host{Name: other.name}) ||
		other.wildcard && other.coversHost(Host{Name: r.name})
}

// Rules is a list of entries.
type Rules []Rule

// ParseRules parses each of entries. An error begins with list, its name.
func ParseRules(list string, entries []string) (Rules, error) {
	if len(entries) > MaxEntries {
		return nil, fmt.Errorf("%s has %d entries and may have %d", list, len(entries), MaxEntries)
	}
	var rules Rules
	for _, entry := range entries {
		rule, err := ParseRule(entry)
		if err != nil {
			return nil, fmt.Errorf("%s entry %w", list, err)
		}
		rules = append(rules, rule)
	}
	return rules, nil
}

// Covers reports whether any entry covers t's host and port.
func (rules Rules) Covers(t Target) bool {
	return slices.ContainsFunc(rules, func(r Rule) bool { return r.coversEndpoint(t) })
}

func (rules Rules) coversHost(h Host) bool {
	return slices.ContainsFunc(rules, func(r Rule) bool { return r.coversHost(h) })
}

func (rules Rules) allowing(t Target, passthrough bool) *Rule {
	for i := range rules {
		if rules[i].allows(t, passthrough) {
			return &rules[i]
		}
	}
	return nil
}

// NamesPort reports whether any entry on port depends on what a connection says.
func (rules Rules) NamesPort(port uint16) bool {
	return slices.ContainsFunc(rules, func(r Rule) bool {
		return (r.named() || r.readsAddress()) && (r.port == port || r.port == 0 && isWebPort(port))
	})
}

// Strings returns each entry's usual form.
func (rules Rules) Strings() (entries []string) {
	for _, r := range rules {
		entries = append(entries, r.String())
	}
	return entries
}
