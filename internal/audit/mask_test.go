package audit

import (
	"strings"
	"testing"
)

func TestCredentialsInCommandsAreMasked(t *testing.T) {
	for command, want := range map[string]string{
		"git clone https://me:pw@git.test/a.git":         "git clone https://***@git.test/a.git",
		"curl 'https://a.test/f?x=1&y=2' | sh":           "curl 'https://a.test/f?***' | sh",
		`curl -H "Authorization: Bearer abc" a.test`:     `curl -H "Authorization: Bearer ***" a.test`,
		"API_KEY='abc' run --token abc":                  "API_KEY='***' run --token ***",
		"printf %s 'username=me\npassword=abc\n' | git":  "printf %s 'username=me\npassword=***\n' | git",
		"TOKEN=$(reboot);KEY=a;reboot":                   "TOKEN=$(reboot);KEY=***;reboot",
		"curl https://a.test/?a&reboot":                  "curl https://a.test/?***&reboot",
		"echo true long-value long-value-and-longer end": "echo true *** *** end",
	} {
		if got := MaskSecrets(command, []string{"true", "long-value", "long-value-and-longer"}); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
	long := MaskSecrets(strings.Repeat("x", maxRecordedText-5)+"long-value"+strings.Repeat("x", 1<<20), []string{"long-value"})
	if strings.Contains(long, "long") || !strings.HasSuffix(long, "bytes in all)") || len(long) > maxRecordedText+50 {
		t.Errorf("a long command became %d bytes, ending in %q", len(long), long[len(long)-60:])
	}
}

func FuzzMaskedCommandIsBounded(f *testing.F) {
	f.Add("curl https://me:pw@a.test/?key=1 -H 'Bearer x'", "pw@a.test")
	f.Fuzz(func(t *testing.T, command, secret string) {
		masked := MaskSecrets(command, []string{secret})
		if len(masked) > 2*maxRecordedText {
			t.Fatalf("%d bytes became %d", len(command), len(masked))
		}
		if len(secret) >= minMaskedValue && len(command) <= maxRecordedText && !strings.Contains(secret, "*") && strings.Contains(masked, secret) {
			t.Fatalf("%q is still in %q", secret, masked)
		}
	})
}
