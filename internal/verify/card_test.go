package verify

import (
	"os"
	"strings"
	"testing"
)

func TestGuestTextStaysTextOnTheCard(t *testing.T) {
	card := &Card{Checks: []Line{{Check: "boot", Status: Failed, Detail: "a|b\n\x1b[2J <img> [x](y) http://h `z`"}}}
	if want := "FAILED       boot  a|b\\n\\x1b[2J <img>"; !strings.Contains(card.Text(), want) {
		t.Errorf("the text lacks %q:\n%s", want, card.Text())
	}
	if want := `| a\|b\\n\\x1b\[2J \<img\> \[x\](y) http:/\/h ` + "\\`z\\` |\n"; !strings.Contains(card.Markdown(), want) {
		t.Errorf("the Markdown lacks %q:\n%s", want, card.Markdown())
	}
}

func TestSearchFindsACanaryAcrossTwoBlocks(t *testing.T) {
	canary, absent := newCanary(), newCanary()
	for at := 1<<20 - len(canary); at <= 1<<20; at++ {
		found := map[string]bool{}
		searchStream(strings.NewReader(strings.Repeat("x", at)+canary), []string{canary, absent}, found)
		if !found[canary] || found[absent] {
			t.Fatalf("at %d: %v", at, found)
		}
	}
}

func TestManualNamesEveryCheck(t *testing.T) {
	page, err := os.ReadFile("../../docs/verify.md")
	must(t, err)
	for _, c := range checks {
		if !strings.Contains(string(page), "| `"+c.name+"` |") {
			t.Errorf("docs/verify.md lacks the check %q", c.name)
		}
	}
}
