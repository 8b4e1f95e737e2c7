package netpolicy

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"net/textproto"
	"slices"
	"strings"

	"golang.org/x/net/http/httpguts"
)

// Limits on what a Spec injects.
const (
	maxTransforms  = 64
	maxCredentials = 64
	maxHeaders     = 20
	maxHeaderName  = 64
	maxHeaderValue = 2048
)

// Header is a header that the gateway sets. Its value is its parts, joined.
type Header struct {
	Name  string
	Parts []Part
}

// Part is a literal or, if Secret is set, the value of the secret of that name.
type Part struct {
	Literal Sensitive
	Secret  string
}

type transform struct {
	scope   Rule
	headers []Header
}

// Binding is a parsed Credential.
type Binding struct {
	Env, Secret string
	// Header is where the secret goes, or empty to follow the guest. Scheme is
	// "Bearer", "Basic" with User, or empty for the bare value.
	Header, Scheme, User string

	scope Rule
}

// Injection is what the gateway does to one request.
type Injection struct {
	Headers  []Header
	Bindings []Binding
	// Guarded means that a credential belongs to the host, if not to this
	// request, so the guest's own must not pass.
	Guarded bool
}

// IsZero reports whether the request is left alone.
func (in Injection) IsZero() bool {
	return len(in.Headers) == 0 && len(in.Bindings) == 0 && !in.Guarded
}

// Keeps reports whether in still sets every header, and sends every secret,
// that old does. Their values may differ.
func (in Injection) Keeps(old Injection) bool {
	for _, header := range old.Headers {
		if !slices.ContainsFunc(in.Headers, func(h Header) bool { return h.Name == header.Name }) {
			return false
		}
	}
	kept := in.secrets()
	return !slices.ContainsFunc(old.secrets(), func(name string) bool { return !slices.Contains(kept, name) })
}

func (in Injection) secrets() []string {
	names := secretsIn(in.Headers)
	for _, b := range in.Bindings {
		names = append(names, b.Secret)
	}
	return names
}

// Injection returns what to do to t, an allowed request.
func (p *Policy) Injection(t Target) (in Injection) {
	if at := slices.IndexFunc(p.transforms, func(tr transform) bool { return tr.scope.allows(t, false) }); at >= 0 {
		in.Headers = p.transforms[at].headers
	}
	for _, b := range p.bindings {
		in.Guarded = in.Guarded || b.scope.allows(t.Connection(), false)
		if b.scope.allows(t, false) {
			in.Bindings = append(in.Bindings, b)
		}
	}
	return in
}

// Injects reports whether any request on a connection to t could be changed.
func (p *Policy) Injects(t Target) bool { return !p.Injection(t.Connection()).IsZero() }

// Secrets names each secret that the policy uses.
func (p *Policy) Secrets() (names []string) {
	for _, tr := range p.transforms {
		names = append(names, secretsIn(tr.headers)...)
	}
	for _, b := range p.bindings {
		names = append(names, b.Secret)
	}
	slices.Sort(names)
	return slices.Compact(names)
}

func secretsIn(headers []Header) (names []string) {
	for _, header := range headers {
		for _, part := range header.Parts {
			if part.Secret != "" && !slices.Contains(names, part.Secret) {
				names = append(names, part.Secret)
			}
		}
	}
	return names
}

func (p *Policy) injectionScopes() (scopes Rules) {
	for _, tr := range p.transforms {
		scopes = append(scopes, tr.scope)
	}
	for _, b := range p.bindings {
		scopes = append(scopes, b.scope)
	}
	return scopes
}

func (p *Policy) compileInjections(spec Spec) error {
	if len(spec.Rules) > maxTransforms || len(spec.Credentials) > maxCredentials {
		return fmt.Errorf("a sandbox may have rules for %d hosts, and %d secrets", maxTransforms, maxCredentials)
	}
	for _, key := range slices.Sorted(maps.Keys(spec.Rules)) {
		scope, err := parseScope(key)
		if err != nil {
			return fmt.Errorf("rules key %w", err)
		}
		if slices.ContainsFunc(p.transforms, func(tr transform) bool { return tr.scope.String() == scope.String() }) {
			return fmt.Errorf("rules key %s: another key names the same host; join the two", quote(key))
		}
		headers, err := parseHostRules(spec.Rules[key])
		if err != nil {
			return fmt.Errorf("rules for %s: %w", quote(key), err)
		}
		p.transforms = append(p.transforms, transform{scope, headers})
	}
	slices.SortStableFunc(p.transforms, func(a, b transform) int { return slices.Compare(b.scope.specificity(), a.scope.specificity()) })

	for _, credential := range spec.Credentials {
		b, err := bind(credential)
		if err != nil {
			return err
		}
		p.bindings = append(p.bindings, b)
	}
	return nil
}

// specificity orders scopes: an exact name, then the longest wildcard, then the
// narrowest set of requests.
func (r Rule) specificity() []int {
	exact := 1
	if r.wildcard {
		exact = 0
	}
	return []int{exact, len(r.name.text), len(r.path), min(len(r.methods), 1)}
}

// parseScope reads where something is injected. That is HTTPS on port 443
// unless the entry says otherwise.
func parseScope(text string) (Rule, error) {
	r, err := ParseRule(text)
	if err != nil {
		return r, err
	}
	if scheme, _, found := strings.Cut(text, "://"); found && r.prefix.IsSingleIP() {
		r.scheme = cmp.Or(r.scheme, Protocol(strings.ToLower(scheme[strings.LastIndexAny(scheme, " \t")+1:])))
	} else if r.name.IsZero() {
		return r, fmt.Errorf("%s: give a host name, such as api.example.com", quote(text))
	}
	if r.scheme == "" && r.port == 80 {
		return r, fmt.Errorf("%s: plain HTTP would show the headers to the network; write http://%s if that is meant", quote(text), r.host())
	}
	r.scheme, r.port = cmp.Or(r.scheme, HTTPS), cmp.Or(r.port, 443)
	return r, nil
}

func parseHostRules(rules []HostRule) (headers []Header, err error) {
	if len(rules) > 1 {
		return nil, errors.New("a host may have one rule; put all its headers in that")
	}
	for _, rule := range rules {
		if len(rule.Headers) > maxHeaders {
			return nil, fmt.Errorf("a rule may set %d headers", maxHeaders)
		}
		for _, name := range slices.Sorted(maps.Keys(rule.Headers)) {
			var header Header
			if header.Name, err = parseHeaderName(name); err != nil {
				return nil, err
			}
			if slices.ContainsFunc(headers, func(h Header) bool { return h.Name == header.Name }) {
				return nil, fmt.Errorf("header %q is given twice", header.Name)
			}
			if header.Parts, err = parseHeaderValue(string(rule.Headers[name])); err != nil {
				return nil, fmt.Errorf("header %q: %w", name, err)
			}
			headers = append(headers, header)
		}
	}
	return headers, nil
}

func parseHeaderName(name string) (string, error) {
	if len(name) > maxHeaderName || !httpguts.ValidHeaderFieldName(name) {
		name, _, _ = strings.Cut(name, ":") // a value may have been pasted with it
		return "", fmt.Errorf("header name %s: use up to %d letters, digits and hyphens", quote(name), maxHeaderName)
	}
	name = textproto.CanonicalMIMEHeaderKey(name)
	switch name {
	case "Host", "Connection", "Content-Length", "Keep-Alive", "Proxy-Connection", "Te", "Trailer", "Transfer-Encoding", "Upgrade":
		return "", fmt.Errorf("header %q routes or frames the request, so it cannot be set", name)
	}
	return name, nil
}

// parseHeaderValue never quotes the value in an error.
func parseHeaderValue(value string) (parts []Part, err error) {
	if len(value) > maxHeaderValue || !httpguts.ValidHeaderFieldValue(value) {
		return nil, fmt.Errorf("a value has at most %d bytes, and no line break or other control character", maxHeaderValue)
	}
	for {
		literal, rest, found := strings.Cut(value, "${e2b.")
		if literal != "" {
			parts = append(parts, Part{Literal: Sensitive(literal)})
		}
		if !found {
			return parts, nil
		}
		if strings.HasPrefix(rest, "identity.") {
			return nil, errors.New("identity tokens (the iam option) are not supported; store a secret and use ${e2b.secrets.NAME}")
		}
		placeholder, rest, closed := strings.Cut(rest, "}")
		name, isSecret := strings.CutPrefix(placeholder, "secrets.")
		if !closed || !isSecret || !isSecretName(name) {
			return nil, errors.New("malformed placeholder; write ${e2b.secrets.NAME}, where NAME has letters, digits, hyphens and underscores")
		}
		parts, value = append(parts, Part{Secret: strings.ToLower(name)}), rest
	}
}

func isSecretName(name string) bool {
	return name != "" && len(name) <= 128 && !strings.ContainsFunc(name, func(r rune) bool { return !isWordChar(r) })
}

func bind(c Credential) (b Binding, err error) {
	if !isSecretName(c.Env) || strings.Contains(c.Env, "-") || '0' <= c.Env[0] && c.Env[0] <= '9' {
		return b, fmt.Errorf("secret %s: name a variable, in letters, digits and underscores, as in API_KEY@api.example.com", quote(c.Env))
	}
	if !isSecretName(c.Secret) {
		return b, fmt.Errorf("secret %s: after = goes the name of a stored secret, never its value", c.Env)
	}
	b = Binding{Env: c.Env, Secret: strings.ToLower(c.Secret)}
	if b.scope, err = parseScope(c.Host); err != nil {
		return b, fmt.Errorf("secret %s: host %w", c.Env, err)
	}
	if b.scope.wildcard {
		return b, fmt.Errorf("secret %s: name each host that may receive it, not %q", c.Env, b.scope.host())
	}
	form, argument, hasArgument := strings.Cut(c.As, ":")
	switch form = strings.ToLower(form); {
	case c.As == "":
	case form == "bearer" && !hasArgument:
		b.Header, b.Scheme = "Authorization", "Bearer"
	case form == "basic" && hasArgument && len(argument) <= maxHeaderValue && !strings.Contains(argument, ":"):
		b.Header, b.Scheme, b.User = "Authorization", "Basic", argument
	case form == "header":
		if b.Header, err = parseHeaderName(argument); err != nil {
			return b, fmt.Errorf("secret %s: %w", c.Env, err)
		}
	default:
		return b, fmt.Errorf("secret %s: send it as bearer, basic:USER or header:NAME", c.Env)
	}
	return b, nil
}
