package mcp

import (
	"bytes"
	"fmt"
	"image"
	_ "image/gif" // for image.DecodeConfig
	_ "image/jpeg"
	_ "image/png"
	"net/http"
	"regexp"
	"strings"
	"unicode/utf8"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"
	_ "golang.org/x/image/webp" // for image.DecodeConfig
)

const (
	// Output keeps its start and, since errors come last, more of its end.
	keptHead, keptTail = 8 << 10, 16 << 10
	maxText            = keptHead + keptTail
	maxError           = 2000

	// A model's API refuses a larger image, and with it the whole conversation.
	maxImageSide = 8000
	// maxImageBytes bounds all the images of one result, to 5 MB in base64.
	maxImageBytes = 3_750_000
	maxImages     = 8
)

// reply is what a tool tells the model.
type reply struct {
	text string
	// notes are hutch's own words, which follow the text in brackets.
	notes  []string
	images []*sdk.ImageContent
	// imageBytes counts what images hold, and leftOut the images that they lack.
	imageBytes, leftOut int
	failed              bool
}

func says(format string, args ...any) *reply { return &reply{text: fmt.Sprintf(format, args...)} }

func (r *reply) note(format string, args ...any) {
	r.notes = append(r.notes, "[hutch: "+shorten(fmt.Sprintf(format, args...), maxError)+"]")
}

// show adds an image, or a note that says why not.
func (r *reply) show(name string, data []byte) {
	kind, problem := imageType(data), ""
	size, _, err := image.DecodeConfig(bytes.NewReader(data))
	switch {
	case len(data) > maxImageBytes:
		problem = fmt.Sprintf("it is over %.2f MB; scale it down", maxImageBytes/1e6)
	case kind == "" || err != nil:
		problem = "it is not a valid PNG, JPEG, GIF or WebP"
	case max(size.Width, size.Height) > maxImageSide:
		problem = fmt.Sprintf("it is %d by %d pixels; scale it to at most %d a side", size.Width, size.Height, maxImageSide)
	case len(r.images) == maxImages || r.imageBytes+len(data) > maxImageBytes:
		problem = "one result holds no more; view a saved file with read_file"
	default:
		r.images = append(r.images, &sdk.ImageContent{Data: data, MIMEType: kind})
		r.imageBytes += len(data)
		return
	}
	if r.leftOut++; r.leftOut <= maxImages {
		r.note("%s is not shown: %s", name, problem)
	}
}

// imageType returns the MIME type that data begins as, if models can view it.
func imageType(data []byte) string {
	switch kind := http.DetectContentType(data); kind {
	case "image/png", "image/jpeg", "image/gif", "image/webp":
		return kind
	}
	return ""
}

func (r *reply) result() *sdk.CallToolResult {
	if more := r.leftOut - maxImages; more > 0 {
		r.note("%d more images are not shown", more)
	}
	text := r.text
	if text != "" && len(r.notes) > 0 && !strings.HasSuffix(text, "\n") {
		text += "\n"
	}
	text += strings.Join(r.notes, "\n")
	result := &sdk.CallToolResult{IsError: r.failed}
	// Models' APIs refuse a block of blank text.
	if strings.TrimSpace(text) != "" {
		result.Content = append(result.Content, &sdk.TextContent{Text: text})
	} else if len(r.images) == 0 {
		result.Content = append(result.Content, &sdk.TextContent{Text: text + "[hutch: no output]"})
	}
	for _, picture := range r.images {
		result.Content = append(result.Content, picture)
	}
	return result
}

// clipped keeps the start and the end of all that is written to it.
type clipped struct {
	head, tail []byte
	total      int64
}

func (c *clipped) Write(p []byte) (int, error) {
	c.total += int64(len(p))
	room := min(keptHead-len(c.head), len(p))
	c.head = append(c.head, p[:room]...)
	c.tail = append(c.tail, p[max(room, len(p)-keptTail):]...)
	if len(c.tail) > 2*keptTail {
		c.tail = append(c.tail[:0], c.tail[len(c.tail)-keptTail:]...)
	}
	return len(p), nil
}

func (c *clipped) String() string {
	if c.total <= maxText {
		return plain(append(c.head[:len(c.head):len(c.head)], c.tail...))
	}
	head, tail := c.head, c.tail[len(c.tail)-keptTail:]
	// Cut between lines if that loses little, and otherwise between characters.
	if end := bytes.LastIndexByte(head, '\n'); end >= keptHead-200 {
		head = head[:end+1]
	} else {
		head = wholeCharacters(head)
	}
	tail = tail[bytes.IndexByte(tail[:200], '\n')+1:]
	for range utf8.UTFMax - 1 {
		if !utf8.RuneStart(tail[0]) {
			tail = tail[1:]
		}
	}
	return fmt.Sprintf("%s\n[hutch: %d of %d bytes were cut here; to see them, send the output to a file and search it or read it in parts]\n%s",
		strings.TrimSuffix(plain(head), "\n"), c.total-int64(len(head)+len(tail)), c.total, plain(tail))
}

// wholeCharacters drops a character that the end of text has split.
func wholeCharacters(text []byte) []byte {
	for i := len(text) - 1; i >= max(len(text)-utf8.UTFMax, 0); i-- {
		if utf8.RuneStart(text[i]) && !utf8.FullRune(text[i:]) {
			return text[:i]
		}
	}
	return text
}

var (
	terminalCodes = regexp.MustCompile(`\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(\x07|\x1b\\)`)
	controls      = regexp.MustCompile(`[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]+`)
)

// plain returns a program's output as valid text, without colours.
func plain(output []byte) string {
	text := terminalCodes.ReplaceAllString(strings.ToValidUTF8(string(output), "\ufffd"), "")
	return controls.ReplaceAllString(text, "\ufffd")
}

func shorten(text string, most int) string {
	if len(text) <= most {
		return text
	}
	return string(wholeCharacters([]byte(text[:most]))) + "..."
}
