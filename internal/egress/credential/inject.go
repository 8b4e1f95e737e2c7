// Package credential puts secrets into a guest's requests, and keeps plain
// echoes of them out of the replies.
package credential

import (
	"crypto/sha256"
	"encoding/base64"
	"encoding/hex"
	"fmt"
	"net/http"
	"slices"
	"strings"

	"golang.org/x/net/http/httpguts"

	"github.com/hutchbox/hutch/internal/fault"
	"github.com/hutchbox/hutch/internal/netpolicy"
)

// authHeaders are where services commonly take a credential. A placeholder is
// replaced only in these.
var authHeaders = []string{
	"Authorization", "X-Api-Key", "Api-Key", "Apikey", "X-Goog-Api-Key", "X-Auth-Token", "X-Auth-Key",
	"X-Access-Token", "X-Api-Token", "Private-Token", "Job-Token", "X-Vault-Token",
}

// Placeholder returns the text that a guest's variable holds. It is worth
// nothing: the link says whose request it is, and the text only which variable
// is meant. So a fork's processes, which hold its parent's, get its own secrets.
func Placeholder(env string, random []byte) string {
	return mark(env) + hex.EncodeToString(random[:16])
}

func mark(env string) string {
	sum := sha256.Sum256([]byte(env))
	return "hutch-placeholder-" + hex.EncodeToString(sum[:4])
}

// Reveal returns the value of the secret with a name.
type Reveal func(name string) (string, error)

// Fetch returns a secret as it goes in a header, without the line ending or
// byte order mark that a file may have given it.
func (reveal Reveal) Fetch(name string) (string, error) {
	value, err := reveal(name)
	if err != nil {
		return "", err
	}
	value = strings.TrimSpace(strings.TrimPrefix(value, "\ufeff"))
	if value == "" || !httpguts.ValidHeaderFieldValue(value) {
		return "", fault.New(fault.Invalid, "the secret %q is empty or has several lines, so it cannot go in a header; store a new value", name)
	}
	return value, nil
}

// Injected is what Inject did to a request.
type Injected struct {
	// Secrets names each secret that it now carries.
	Secrets []string
	// Mask hides them in the reply. It is nil if there is nothing to hide.
	Mask *Mask
}

// injector builds the headers of one request.
type injector struct {
	reveal  Reveal
	set     http.Header
	secrets []string
	hidden  []string
	err     error
}

// Inject changes the header of a request that is about to be sent, after its
// hop-by-hop headers are gone. On error the request must not be sent.
func Inject(header http.Header, in netpolicy.Injection, reveal Reveal) (Injected, error) {
	j := &injector{reveal: reveal, set: http.Header{}}
	for _, h := range in.Headers {
		j.render(h)
	}
	var following []netpolicy.Binding
	for _, b := range in.Bindings {
		if b.Header == "" {
			following = append(following, b)
		} else if j.set[b.Header] == nil {
			j.set.Set(b.Header, j.form(b.Scheme, b.User, j.secret(b.Secret)))
		}
	}
	j.follow(header, following)
	if j.err != nil {
		return Injected{}, j.err
	}

	ours := in.Guarded || len(j.hidden) > 0
	for name := range header {
		// Some servers read an underscore as a hyphen.
		usual := http.CanonicalHeaderKey(strings.ReplaceAll(name, "_", "-"))
		if j.set[usual] != nil || ours && (usual == "Cookie" || slices.Contains(authHeaders, usual)) {
			delete(header, name)
		}
	}
	for name, values := range j.set {
		header[name] = values
	}
	mask := NewMask(j.hidden...)
	if mask != nil {
		askForPlainReply(header)
	}
	return Injected{Secrets: j.secrets, Mask: mask}, nil
}

func (j *injector) secret(name string) string {
	value, err := j.reveal.Fetch(name)
	if err != nil {
		j.err = fmt.Errorf("secret %s: %w", name, err)
	}
	if !slices.Contains(j.secrets, name) {
		j.secrets = append(j.secrets, name)
	}
	j.hidden = append(j.hidden, value)
	return value
}

// render sets a header of a rule. A literal counts as a credential if its
// header is named like one; hiding "application/json" would spoil replies.
func (j *injector) render(h netpolicy.Header) {
	var value strings.Builder
	literal := true
	for _, part := range h.Parts {
		if part.Secret == "" {
			value.WriteString(string(part.Literal))
		} else {
			value.WriteString(j.secret(part.Secret))
			literal = false
		}
	}
	j.set.Set(h.Name, value.String())
	scheme, token := splitScheme(value.String())
	if user, password, ok := decodeBasic(scheme, token); ok {
		j.hidden = append(j.hidden, token, keyOf(user, password))
	} else if literal && namedLikeCredential(h.Name) {
		j.hidden = append(j.hidden, token)
	}
}

// keyOf returns whichever half of a Basic credential is the key.
func keyOf(user, password string) string {
	if isFiller(password) {
		return user
	}
	return password
}

// isFiller reports whether password is what services ask for beside a key that
// stands in the user's place.
func isFiller(password string) bool { return len(password) <= 1 || password == "x-oauth-basic" }

func namedLikeCredential(name string) bool {
	name = strings.ToLower(name)
	return slices.ContainsFunc([]string{"auth", "token", "key", "secret", "password", "cookie", "credential"},
		func(word string) bool { return strings.Contains(name, word) })
}

// follow puts secrets where the guest put their placeholders. If it sent some
// other credential and none of ours is in place, ours replaces that.
func (j *injector) follow(sent http.Header, bindings []netpolicy.Binding) {
	if len(bindings) == 0 {
		return
	}
	for _, name := range authHeaders {
		for _, value := range sent[name] {
			if j.set[name] == nil {
				j.substitute(name, value, bindings)
			}
		}
	}
	if len(j.hidden) > 0 {
		return
	}
	for _, name := range authHeaders {
		if values := sent[name]; len(values) > 0 {
			scheme, token := schemeIn(name, values[0])
			user, _, _ := decodeBasic(scheme, token)
			j.set.Set(name, j.form(scheme, user, j.secret(bindings[0].Secret)))
			return
		}
	}
}

// substitute keeps only the shape of the guest's value, so that it cannot send
// a credential of its own beside ours.
func (j *injector) substitute(name, value string, bindings []netpolicy.Binding) {
	meant := func(text string) (string, bool) {
		for _, b := range bindings {
			if strings.Contains(text, mark(b.Env)) {
				return j.secret(b.Secret), true
			}
		}
		return "", false
	}
	scheme, token := schemeIn(name, value)
	if secret, found := meant(token); found {
		j.set.Set(name, strings.TrimSpace(scheme+" "+secret))
		return
	}
	user, password, _ := decodeBasic(scheme, token)
	secretUser, inUser := meant(user)
	secretPassword, inPassword := meant(password)
	switch {
	case inUser && inPassword:
		j.set.Set(name, j.form(scheme, secretUser, secretPassword))
	case inPassword:
		j.set.Set(name, j.form(scheme, user, secretPassword))
	case inUser && isFiller(password):
		j.set.Set(name, j.form(scheme, secretUser, password))
	case inUser:
		j.set.Set(name, j.form(scheme, secretUser, ""))
	}
}

func (j *injector) form(scheme, user, secret string) string {
	if strings.EqualFold(scheme, "Basic") {
		secret = base64.StdEncoding.EncodeToString([]byte(user + ":" + secret))
		j.hidden = append(j.hidden, secret)
	}
	return strings.TrimSpace(scheme + " " + secret)
}

// schemeIn splits a value that the guest sent. Only Authorization has a scheme.
func schemeIn(name, value string) (scheme, token string) {
	if name != "Authorization" {
		return "", value
	}
	return splitScheme(value)
}

func splitScheme(value string) (scheme, token string) {
	const longest = 16
	scheme, token, found := strings.Cut(value, " ")
	if !found || len(scheme) > longest || !httpguts.ValidHeaderFieldName(scheme) {
		return "", value
	}
	return scheme, strings.TrimSpace(token)
}

func decodeBasic(scheme, token string) (user, password string, ok bool) {
	pair, err := base64.StdEncoding.DecodeString(token)
	if !strings.EqualFold(scheme, "Basic") || err != nil {
		return "", "", false
	}
	return strings.Cut(string(pair), ":")
}
