package audit

import (
	"regexp"
	"strconv"
	"strings"
)

const (
	// maxRecordedText is how much of a command is kept.
	maxRecordedText = 8000
	// minMaskedValue keeps values such as "1" and "true" from blanking a command.
	minMaskedValue = 8
	mask           = "***"
)

// secretShapes are where credentials usually sit in a command. Each keeps its
// first group. What they mask holds no shell syntax, so that they cannot be
// used to hide a second command.
var secretShapes = func() []*regexp.Regexp {
	const value = `[\w@%+=:,./~!*#^-]+`
	return []*regexp.Regexp{
		regexp.MustCompile(`(://)[\w%+=:,.~!*-]+(?P<after>@)`),
		regexp.MustCompile(`(://[\w@%+:,./~*-]+\?)` + value + `(?:&[\w.%-]+=` + value + `)*`),
		regexp.MustCompile(`(?i)((?:password|passwd|secret|token|credential|signature|sig|key)s?(?:=|: |": ?)["']?)` + value),
		regexp.MustCompile(`(?i)((?:--password|--token|--api-key|bearer|authorization: (?:basic|token)) ["']?)` + value),
		regexp.MustCompile(`(e2b_)[0-9a-f]{40}`),
	}
}()

// MaskSecrets hides the given values, and whatever looks like a credential. It
// cuts a long command, and says so.
func MaskSecrets(command string, secrets []string) string {
	// Values are sought past the cut, so that one which straddles it is masked too.
	hidden := make([]bool, min(len(command), maxRecordedText))
	for _, secret := range secrets {
		text := command[:min(len(command), len(hidden)+len(secret))]
		for at := 0; len(secret) >= minMaskedValue; {
			found := strings.Index(text[at:], secret)
			if found < 0 {
				break
			}
			start := at + found
			at = start + len(secret)
			for i := start; i < min(at, len(hidden)); i++ {
				hidden[i] = true
			}
		}
	}
	var shown strings.Builder
	for i, hide := range hidden {
		if !hide {
			shown.WriteByte(command[i])
		} else if i == 0 || !hidden[i-1] {
			shown.WriteString(mask)
		}
	}
	masked := shown.String()
	for _, shape := range secretShapes {
		masked = shape.ReplaceAllString(masked, "${1}"+mask+"${after}")
	}
	if len(command) > maxRecordedText {
		return strings.ToValidUTF8(masked, "") + "… (" + strconv.Itoa(len(command)) + " bytes in all)"
	}
	return masked
}
