package mcp

import (
	"bytes"
	"fmt"
	"image"
	"image/png"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"unicode/utf8"

	"golang.org/x/text/encoding/unicode"
	"pgregory.net/rapid"
)

var cutMark = regexp.MustCompile(`(?s)^(.*)\n\[hutch: (\d+) of (\d+) bytes were cut here[^\]]*\]\n(.*)$`)

func TestOutputIsWholeOrSaysHowMuchWasCut(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var output clipped
		var all string
		for range rapid.IntRange(0, 6).Draw(t, "writes") {
			part := strings.Repeat(rapid.SampledFrom([]string{"a", "é", "語", "line\n"}).Draw(t, "text"), rapid.IntRange(0, 12000).Draw(t, "times"))
			at := rapid.IntRange(0, len(part)).Draw(t, "split")
			fmt.Fprint(&output, part[:at])
			fmt.Fprint(&output, part[at:])
			all += part
		}
		got := output.String()
		if len(all) <= maxText {
			if got != all {
				t.Fatalf("%d bytes became %d", len(all), len(got))
			}
			return
		}
		m := cutMark.FindStringSubmatch(got)
		if m == nil || !strings.HasPrefix(all, m[1]) || !strings.HasSuffix(all, m[4]) || m[3] != strconv.Itoa(len(all)) {
			t.Fatalf("not the start, a mark and the end of %d bytes", len(all))
		}
		// The mark's own line break may stand for one of the output's.
		cut, _ := strconv.Atoi(m[2])
		if kept := len(m[1]) + len(m[4]); kept > maxText || kept < maxText-410 || len(all)-kept-cut > 1 || len(all)-kept-cut < 0 {
			t.Fatalf("kept %d and counted %d of %d", kept, cut, len(all))
		}
	})
}

func TestOutputLosesColoursAndBytesThatAreNoText(t *testing.T) {
	if got := plain([]byte("\x1b[1;31mred\x1b[0m \x1b]0;title\x07\xff\x00\ttab\n")); got != "red \ufffd\ufffd\ttab\n" {
		t.Errorf("got %q", got)
	}
}

func textOf(t interface{ Fatal(...any) }, content string, in readInput) *reply {
	answer, err := view(strings.NewReader(content), in)
	if err != nil {
		t.Fatal(err)
	}
	return answer
}

var nextOffset = regexp.MustCompile(`go on with offset (\d+)`)

func TestFollowingTheOffsetsReadsAWholeFile(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var lines []string
		for _, length := range rapid.SliceOfN(rapid.IntRange(0, 6000), 1, 20).Draw(t, "lengths") {
			lines = append(lines, strings.Repeat("é", length))
		}
		content, got := strings.Join(lines, "\n"), ""
		for in := (readInput{Limit: rapid.IntRange(0, 3).Draw(t, "limit")}); ; {
			answer := textOf(t, content, in)
			got += answer.text
			next := nextOffset.FindStringSubmatch(strings.Join(answer.notes, ""))
			if next == nil || len(got) > len(content) {
				break
			}
			in.Offset, _ = strconv.Atoi(next[1])
		}
		if got != content {
			t.Fatalf("read %d of %d bytes", len(got), len(content))
		}
	})
}

func TestReadSaysWhatItDoesNotShow(t *testing.T) {
	long := "x" + strings.Repeat("語", maxText) + "\nnext\n"
	for _, c := range []struct {
		content string
		offset  int
		want    string
	}{
		{"", 0, "the file is empty"},
		{"a\nb", 3, "only 2 lines"},
		{long, 1, "line 1 was cut"},
		{long, 2, "next\n"},
		{long, 3, "only 2 lines"},
		{"\x89PNG\r\n\x1a\nbroken", 0, "not a valid PNG"},
	} {
		answer := textOf(t, c.content, readInput{Offset: c.offset})
		if got := answer.text + strings.Join(answer.notes, ""); !strings.Contains(got, c.want) || !utf8.ValidString(got) || strings.Contains(got, "\ufffd") {
			t.Errorf("%.20q from line %d: want %q, got %.80q", c.content, c.offset, c.want, got)
		}
	}
	if _, err := view(strings.NewReader("\x7fELF\x00"), readInput{}); err == nil {
		t.Error("a program was read as text")
	}
}

func TestFilesAreReadAndEditedInTheFormThatTheyHave(t *testing.T) {
	crlf := func(text string) string { return strings.ReplaceAll(text, "\n", "\r\n") }
	utf16 := func(order unicode.Endianness) func(string) string {
		return func(text string) string {
			encoded, _ := unicode.UTF16(order, unicode.UseBOM).NewEncoder().String(crlf(text))
			return encoded
		}
	}
	for name, save := range map[string]func(string) string{
		"plain":     func(text string) string { return text },
		"CRLF":      crlf,
		"BOM":       func(text string) string { return "\ufeff" + text },
		"Latin-1":   func(text string) string { return strings.ReplaceAll(text, "é", "\xe9") },
		"UTF-16 LE": utf16(unicode.LittleEndian),
		"UTF-16 BE": utf16(unicode.BigEndian),
		"mixed":     func(text string) string { return crlf(text) + "end\n" },
	} {
		file := save("one\ntwo\ncafé\n")
		if got := textOf(t, file, readInput{Limit: 1}).text; strings.TrimSpace(got) != "one" {
			t.Errorf("%s: read %q", name, got)
		}
		got, _, err := edit([]byte(file), editInput{OldText: "one\ntwo", NewText: "1\n2\n3"})
		if want := save("1\n2\n3\ncafé\n"); err != nil || string(got) != want {
			t.Errorf("%s: got %q, %v; want %q", name, got, err, want)
		}
	}
}

func TestAnEditThatIsUnclearOrUnboundedIsRefused(t *testing.T) {
	for _, c := range []struct {
		content string
		in      editInput
		want    string
	}{
		{"a a", editInput{OldText: "b"}, "not in the file"},
		{"a a", editInput{OldText: "a"}, "2 times"},
		{"aaa", editInput{OldText: "aa"}, "2 times"},
		{strings.Repeat("a", 1<<16), editInput{OldText: "a", NewText: strings.Repeat("b", 1<<16), ReplaceAll: true}, "8 MiB"},
		{"\xff\xfea\x00\x00\xd8", editInput{OldText: "a"}, "UTF-16"},
	} {
		if _, _, err := edit([]byte(c.content), c.in); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("%.10q: want %q, got %v", c.content, c.want, err)
		}
	}
}

func TestOnlyImagesThatAModelTakesAreShown(t *testing.T) {
	picture := func(width int) []byte {
		var file bytes.Buffer
		if err := png.Encode(&file, image.NewGray(image.Rect(0, 0, width, 1))); err != nil {
			t.Fatal(err)
		}
		return file.Bytes()
	}
	answer := &reply{}
	answer.show("wide", picture(maxImageSide+1))
	answer.show("heavy", append(picture(1), make([]byte, maxImageBytes)...))
	answer.show("page", []byte("<svg/>"))
	// The header of a lossless WebP of 16,384 by 1.
	answer.show("long", []byte("RIFF\x12\x00\x00\x00WEBPVP8L\x05\x00\x00\x00\x2f\xff\x3f\x00\x00\x00"))
	answer.show("broken", []byte("RIFF\x12\x00\x00\x00WEBPVP8 "))
	for range 100 {
		answer.show("small", picture(1))
	}
	blocks, notes := len(answer.result().Content), strings.Join(answer.notes, "\n")
	for _, want := range []string{
		"wide is not shown: it is 8001", "heavy is not shown: it is over", "page is not shown",
		"long is not shown: it is 16384", "broken is not shown: it is not a valid", "89 more images",
	} {
		if blocks != 1+maxImages || !strings.Contains(notes, want) {
			t.Errorf("want %q; got %d blocks and\n%s", want, blocks, notes)
		}
	}
}
