package termtext

import (
	"encoding/json"
	"strconv"
	"strings"
	"testing"
	"unicode/utf8"

	"pgregory.net/rapid"
)

func TestEscapeShowsWhatWouldSteerATerminal(t *testing.T) {
	for in, want := range map[string]string{
		"plain name.txt":       "plain name.txt",
		"日本語 فارسی\u200cها":    "日本語 فارسی\u200cها",
		"a\nb\r\tc":            `a\nb\r\tc`,
		"\x1b]52;c;AAAA\a":     `\x1b]52;c;AAAA\a`,
		"evil\u202etxt.exe":    `evil\u202etxt.exe`,
		"\u009b2J\x7f":         `\u009b2J\x7f`,
		"bad\xff\x9b":          `bad\xff\x9b`,
		"a\u2028b\u200b\u2066": `a\u2028b\u200b\u2066`,
		"tag\U000e0041":        `tag\U000e0041`,
	} {
		if got := Escape(in); got != want {
			t.Errorf("Escape(%q) = %q, want %q", in, got, want)
		}
	}
}

var hostileText = rapid.Custom(func(t *rapid.T) string {
	pieces := []string{"a", " ", "=", `"`, `\`, "\n", "\r", "\x1b", "[", "31", "m", "J", "é", "\u202e", "\u009b", "\xff", "\xe2", "\U000e0041", "\u00a0"}
	return strings.Join(rapid.SliceOf(rapid.SampledFrom(pieces)).Draw(t, "pieces"), "")
})

func TestFieldIsOneWordThatLosesNothing(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		in := hostileText.Draw(t, "text")
		got := Field(in)
		if strings.ContainsFunc(got, unsafe) || !utf8.ValidString(got) {
			t.Fatalf("%q is unsafe", got)
		}
		if got == in && !strings.ContainsAny(in, ` ="`) {
			return
		}
		if back, err := strconv.Unquote(got); err != nil || back != in {
			t.Fatalf("%s reads back as %q, %v", got, back, err)
		}
	})
}

func TestJSONKeepsItsValue(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		in := strings.ToValidUTF8(hostileText.Draw(t, "text"), "?")
		encoded, _ := json.Marshal(in)
		safe := JSON(encoded)
		var back string
		if err := json.Unmarshal(safe, &back); err != nil || back != in || strings.ContainsFunc(string(safe), unsafe) {
			t.Fatalf("%q reads back as %q, %v", safe, back, err)
		}
	})
}

func filter(chunks ...string) string {
	var out strings.Builder
	w := NewWriter(&out)
	for _, chunk := range chunks {
		_, _ = w.Write([]byte(chunk))
	}
	_ = w.Close()
	return out.String()
}

func TestWriterKeepsLinesAndColoursOnly(t *testing.T) {
	got := filter("\x1b[1;31mred\tx\r\n\x1b[2J\x1b]0;title\a\x1b[")
	if want := "\x1b[1;31mred\tx\r\n" + `\x1b[2J\x1b]0;title\a\x1b[` + "\x1b[0m"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestWriterDoesNotDependOnWhereOutputIsSplit(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		in := hostileText.Draw(t, "text")
		at := rapid.IntRange(0, len(in)).Draw(t, "split")
		if whole, split := filter(in), filter(in[:at], in[at:]); whole != split {
			t.Fatalf("whole %q, split %q", whole, split)
		}
	})
}
