package egress

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"net"
	"strconv"
	"syscall"

	"github.com/hutchbox/hutch/internal/audit"
	"github.com/hutchbox/hutch/internal/egress/credential"
	"github.com/hutchbox/hutch/internal/egress/upstream"
	"github.com/hutchbox/hutch/internal/netpolicy"
)

const (
	maxShownMethod = 32
	maxShownPath   = 512
)

var errGuestHandshake = errors.New("the guest's client broke off TLS; if it pins certificates, add its host to hutch.passthrough")

func (s *session) record(ctx context.Context, kind audit.Kind, action string, fields map[string]string) {
	if recorder := s.gateway.config.Audit; recorder != nil {
		key := cmp.Or(audit.KeyFrom(ctx), s.key)
		recorder.Record(context.WithoutCancel(ctx), audit.Event{Key: key, Project: s.project, Sandbox: s.id, Kind: kind, Action: action, Fields: fields})
	}
}

// shown cuts t's request to a length fit for a log or a prompt. A method is a
// token and a path is escaped, so both are printable ASCII.
func shown(t netpolicy.Target) netpolicy.Target {
	cut := func(text string, limit int) string {
		if len(text) > limit {
			text = text[:limit] + "..."
		}
		quoted := strconv.QuoteToASCII(text) // HTTP/2 does not check the method
		return quoted[1 : len(quoted)-1]
	}
	t.Method, t.Path = cut(t.Method, maxShownMethod), cut(t.Path, maxShownPath)
	return t
}

func targetFields(t netpolicy.Target) map[string]string {
	fields := map[string]string{"host": t.Host.String(), "port": strconv.Itoa(int(t.Port)), "protocol": string(t.Protocol)}
	if t.Method != "" {
		t = shown(t)
		fields["method"], fields["path"] = t.Method, t.Path
	}
	return fields
}

func (s *session) recordDecision(ctx context.Context, action string, t netpolicy.Target, verdict netpolicy.Verdict) {
	fields := targetFields(t)
	fields["reason"] = string(verdict.Reason)
	if verdict.Rule != nil {
		fields["rule"] = verdict.Rule.String()
	}
	s.record(ctx, audit.Network, action, fields)
}

// allow records that t is being reached.
func (s *session) allow(ctx context.Context, t netpolicy.Target, verdict netpolicy.Verdict) {
	if s.policy.Load().Learns() {
		if verdict.Rule != nil && verdict.Rule.Scoped() {
			s.ledger.learn(verdict.Rule.String())
		} else {
			s.ledger.learn(t.Entry())
		}
	}
	s.recordDecision(ctx, "allow", t, verdict)
}

// deny records d for the operator, with the entry that would lift it.
func (s *session) deny(ctx context.Context, d *denial) {
	fields := targetFields(d.target)
	fields["reason"] = string(d.verdict.Reason)
	if d.verdict.Class != netpolicy.Public {
		fields["class"] = string(d.verdict.Class)
	}
	if d.mendable() {
		fields["allow"] = d.target.Entry()
	}
	s.ledger.denied(Denial{Entry: d.target.Entry(), Reason: d.verdict.Reason, Allowable: d.mendable()})
	s.record(ctx, audit.Network, "deny", fields)
}

// recordFailure records that an allowed target could not be reached.
func (s *session) recordFailure(ctx context.Context, t netpolicy.Target, err error) {
	if ctx.Err() == nil {
		fields := targetFields(t)
		fields["error"] = failureClass(err)
		s.record(ctx, audit.Network, "fail", fields)
	}
}

// recordLookup records who was asked about a name.
func (s *session) recordLookup(ctx context.Context, name netpolicy.Name, asked string) {
	s.record(ctx, audit.Network, "lookup", map[string]string{"host": name.String(), "asked": asked})
}

// failureClass describes err in words of our own. Its text could quote a reply,
// and with it a secret, or name the host's own network.
func failureClass(err error) string {
	if proxy, ok := errors.AsType[*upstream.ProxyError](err); ok {
		if proxy.Reached {
			return proxy.Proxy + " refused the tunnel or the login, or failed its TLS check"
		}
		return proxy.Proxy + " cannot be reached"
	}
	for _, known := range []error{
		errGuestHandshake, errTooManyLookups, credential.ErrUnreadable,
		syscall.ECONNREFUSED, syscall.ECONNRESET, syscall.ENETUNREACH, syscall.EHOSTUNREACH,
	} {
		if errors.Is(err, known) {
			return known.Error()
		}
	}
	if _, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
		return "its certificate is not trusted"
	}
	if isNotFound(err) {
		return "there is no such host"
	}
	if _, ok := errors.AsType[*net.DNSError](err); ok {
		return "its name could not be looked up"
	}
	if timeout, ok := errors.AsType[net.Error](err); ok && timeout.Timeout() {
		return "it timed out"
	}
	return "the connection ended without a valid reply"
}
