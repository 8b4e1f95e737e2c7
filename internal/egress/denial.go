package egress

import (
	"fmt"
	"net/http"

	"github.com/hutchbox/hutch/internal/netpolicy"
)

// The gateway's own reasons to deny, beside the policy's.
const (
	refused       netpolicy.Reason = "refused"
	unanswered    netpolicy.Reason = "unanswered"
	hostMismatch  netpolicy.Reason = "host-mismatch"
	unforwardable netpolicy.Reason = "unsupported-request"
	unproxied     netpolicy.Reason = "udp-with-proxy"
	secretMissing netpolicy.Reason = "secret-unavailable"
	policyChanged netpolicy.Reason = "policy-changed"
	tooMany       netpolicy.Reason = "too-many-at-once"
	overRequests  netpolicy.Reason = "request-budget"
	overBytes     netpolicy.Reason = "byte-budget"
	overSecretUse netpolicy.Reason = "secret-budget"
)

// DeniedHeader marks a reply as the gateway's own, and holds the reason.
const DeniedHeader = "Hutch-Denied"

// denial is the error for a flow or request that is not allowed.
type denial struct {
	target  netpolicy.Target
	verdict netpolicy.Verdict
}

func (d *denial) Error() string { return fmt.Sprintf("%s is denied: %s", d.target, d.verdict.Reason) }

// mendable reports whether an allow entry of the sandbox's own would lift d.
func (d *denial) mendable() bool {
	switch d.verdict.Reason {
	case netpolicy.Unlisted, netpolicy.OutOfScope, netpolicy.DeniedAddress, netpolicy.Unapproved, refused, unanswered:
		return d.target.Protocol != netpolicy.UDP || d.target.Name.IsZero()
	default:
		return false
	}
}

var causes = map[netpolicy.Reason]string{
	netpolicy.Unlisted:         "the sandbox's network policy does not list it",
	netpolicy.Unapproved:       "the sandbox's network policy does not list it",
	netpolicy.OutOfScope:       "the sandbox's network policy allows only other methods or paths there",
	netpolicy.DeniedAddress:    "the sandbox's network policy denies its address",
	netpolicy.OwnService:       "it is hutch itself, which no sandbox may reach",
	netpolicy.OperatorDenied:   "the server's operator denies it (--egress-deny)",
	netpolicy.OperatorUnlisted: "the server's operator does not list it (--egress-allow)",

	refused:       "a person refused it",
	unanswered:    "nobody approved it in time (hutch approve)",
	hostMismatch:  "its Host differs from the name that the connection was opened for; open a connection for each host",
	unforwardable: "the gateway passes on no CONNECT or TRACE, and only requests for a path; connect directly, with no proxy",
	unproxied:     "UDP cannot go through the proxy",
	secretMissing: "a secret that the policy sends there is gone or unusable; store it again with hutch secret",
	policyChanged: "the sandbox's network policy changed while it was under way",
	tooMany:       "the sandbox has too many requests under way; try again when some have finished",
	overRequests:  "the sandbox has spent its budget of requests (hutch.max-requests)",
	overBytes:     "the sandbox has spent its budget of bytes sent (hutch.max-bytes-sent)",
	overSecretUse: "the sandbox has spent its budget for a secret (hutch.max-secret-uses)",
}

// sentence says what was denied, why, and how to allow it. It quotes nothing
// of the guest's but a parsed host.
func (s *session) sentence(d *denial) string {
	cause := causes[d.verdict.Reason]
	if d.verdict.Reason == netpolicy.Banned {
		cause = fmt.Sprintf("its address is not public (%s), and only the server's operator can open it (--egress-allow-private)", d.verdict.Class)
	}
	text := fmt.Sprintf("%s is blocked: %s.", d.target.Entry(), cause)
	if d.mendable() {
		text += fmt.Sprintf(" To allow it, %s.", s.gateway.config.AllowHint(d.target.Entry()))
	}
	return text
}

func (s *session) writeDenial(w http.ResponseWriter, d *denial) {
	status := http.StatusForbidden
	if d.verdict.Reason == tooMany {
		status = http.StatusServiceUnavailable
		w.Header().Set("Retry-After", "1")
	}
	w.Header().Set(DeniedHeader, string(d.verdict.Reason))
	w.Header().Set("Cache-Control", "no-store")
	http.Error(w, "hutch: "+s.sentence(d), status)
}
