package netpolicy

// Reason is why a Target is allowed or not. The audit log records it.
type Reason string

// The reasons that allow.
const (
	Listed   Reason = "listed"
	Default  Reason = "default"
	Learning Reason = "learning"
	Approved Reason = "approved"
)

// The reasons that do not.
const (
	// Unapproved may become Approved if a person agrees.
	Unapproved Reason = "unapproved"
	Unlisted   Reason = "unlisted"
	// OutOfScope is a request to a listed host by another method or path.
	OutOfScope Reason = "out-of-scope"
	// DeniedAddress is in a range that the sandbox's own policy denies.
	DeniedAddress    Reason = "denied-address"
	Banned           Reason = "banned-address"
	OwnService       Reason = "own-service"
	OperatorDenied   Reason = "operator-denied"
	OperatorUnlisted Reason = "operator-unlisted"
)

// Verdict is a decision on a Target. The zero value denies.
type Verdict struct {
	Reason Reason
	// Rule is the entry that a Listed target matched.
	Rule *Rule
	// Class is the kind of a Banned address.
	Class Class
}

// Allowed reports whether the target may be reached.
func (v Verdict) Allowed() bool {
	return v.Reason == Listed || v.Reason == Default || v.Reason == Learning || v.Reason == Approved
}
