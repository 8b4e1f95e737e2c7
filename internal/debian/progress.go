package debian

import (
	"bytes"
	"fmt"
	"strings"
)

// phase is a stretch of mmdebstrap's work, and its share of the whole.
type phase struct {
	prefix, step string
	from, to     int
}

var phases = []phase{
	{"I: running apt-get update", "reading package lists", 0, 3},
	{"I: downloading packages", "installing the core system", 3, 15},
	{"I: installing remaining packages", "installing packages", 15, 90},
	{"I: creating tarball", "collecting files", 90, 90},
}

// keptLines and maxLine bound what a failure reports.
const (
	keptLines = 6
	maxLine   = 300
)

// buildLog turns mmdebstrap's verbose output into progress, and remembers what
// would explain a failure.
type buildLog struct {
	report func(step string, percent int)

	partial        []byte
	phase          phase
	packages, done int
	last, problems []string
}

func (l *buildLog) Write(p []byte) (int, error) {
	for piece := range bytes.Lines(p) {
		l.partial = append(l.partial, piece[:min(len(piece), 4096-len(l.partial))]...)
		if piece[len(piece)-1] == '\n' {
			l.read(strings.TrimSpace(string(l.partial)))
			l.partial = l.partial[:0]
		}
	}
	return len(p), nil
}

func (l *buildLog) read(line string) {
	line = withoutCredentials(line)
	line = line[:min(len(line), maxLine)]
	l.last = append(l.last[max(0, len(l.last)+1-keptLines):], line)
	if hasPrefix(line, "E: ", "Err:", "W: GPG", "dpkg: error") && len(l.problems) < keptLines {
		l.problems = append(l.problems, line)
	}

	var upgraded, packages int
	if n, _ := fmt.Sscanf(line, "%d upgraded, %d newly", &upgraded, &packages); n == 2 {
		l.packages = packages
	}
	// Each package is fetched, unpacked and set up.
	if l.packages > 0 && hasPrefix(line, "Get:", "Unpacking ", "Setting up ") {
		l.done = min(l.done+1, 3*l.packages)
		l.report(l.phase.step, l.phase.from+(l.phase.to-l.phase.from)*l.done/(3*l.packages))
	}
	for _, next := range phases {
		if strings.HasPrefix(line, next.prefix) {
			l.phase, l.packages, l.done = next, 0, 0
			l.report(next.step, next.from)
		}
	}
}

// explain says what went wrong, and the fix where there is a usual one.
func (l *buildLog) explain() string {
	lines := l.problems
	if len(lines) == 0 {
		lines = l.last
	}
	text := strings.Join(lines, "; ")
	for _, known := range []struct{ sign, fix string }{
		{"No space left", "free some space on the data directory's disk"},
		{"enough free space", "free some space on the data directory's disk"},
		{"NO_PUBKEY", keyringFix},
		{"is not signed", keyringFix},
		{"Failed to fetch", "check the network, or name another mirror with --debian-mirror"},
		{"Release file", "name another mirror with --debian-mirror"},
		{"unshare", "building needs mount and PID namespaces; run hutch doctor"},
	} {
		if strings.Contains(text, known.sign) {
			return fmt.Sprintf("%s (%s)", known.fix, text)
		}
	}
	return text
}

func hasPrefix(line string, prefixes ...string) bool {
	for _, prefix := range prefixes {
		if strings.HasPrefix(line, prefix) {
			return true
		}
	}
	return false
}
