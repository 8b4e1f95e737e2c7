package guestapi

// `hutch-guest probe VERB ARG...` is the program that hutch verify runs in its
// sandboxes, so that it needs nothing of the template.
const (
	// ProbeCommand is that first argument.
	ProbeCommand = "probe"
	// ProbeRefused is its exit status when it made the attempt and that failed.
	// Any other status but 0 means that it did not get as far.
	ProbeRefused = 3
	// CanaryPrefix begins each canary, and the name of each file that holds one.
	// 32 hex digits follow.
	CanaryPrefix = "hutchcanary"
	// CanaryLength is the length of a whole canary.
	CanaryLength = len(CanaryPrefix) + 32
)
