package cli

import (
	"bufio"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/hutchbox/hutch/internal/apiv1"
	"github.com/hutchbox/hutch/internal/termtext"
)

const watchEvery = 250 * time.Millisecond

var answers = map[string]apiv1.Decision{
	"y": {Decision: "allow", Scope: "once"}, "yes": {Decision: "allow", Scope: "once"},
	"a": {Decision: "allow", Scope: "sandbox"}, "always": {Decision: "allow", Scope: "sandbox"},
	"n": {Decision: "deny", Scope: "once"}, "no": {Decision: "deny", Scope: "once"},
	"v": {Decision: "deny", Scope: "sandbox"}, "never": {Decision: "deny", Scope: "sandbox"},
}

// watchApprovals asks about each request as it comes, until its input ends.
func watchApprovals(cmd *cobra.Command, sandbox string) error {
	if !isTerminal(os.Stdin) {
		return usagef("--watch asks at a terminal; in a script, use `hutch approve --json` and answer by id")
	}
	typed := make(chan string)
	go func() {
		defer close(typed)
		for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
			typed <- strings.ToLower(strings.TrimSpace(lines.Text()))
		}
	}()
	out := cmd.ErrOrStderr()
	notef(cmd, "watching for requests; Ctrl-D stops")
	// asked is the request on the screen. One that goes away stays there until
	// Enter, or a guest could swap another in under a half-typed answer.
	var asked *waitingRequest
	prompt := func() { fmt.Fprint(out, "  allow it? [y]es, [a]lways, [n]o, ne[v]er: ") }
	for tick := time.Tick(watchEvery); ; {
		select {
		case <-cmd.Context().Done():
			return nil
		case line, more := <-typed:
			answer, known := answers[line]
			switch {
			case !more:
				return nil
			case asked == nil:
			case !known && line != "":
				prompt()
			default:
				if known {
					if err := decide(cmd, []waitingRequest{*asked}, asked.ApprovalID, answer); err != nil {
						notef(cmd, "%s", oneLine(err))
					}
					asked.host.CloseIdle()
				}
				asked = nil
			}
		case <-tick:
			if asked != nil {
				continue
			}
			waiting, err := listWaiting(cmd, sandbox)
			if err != nil && (sandbox != "" || !errors.Is(err, errNoServer)) {
				return err
			}
			if at := slices.IndexFunc(waiting, func(w waitingRequest) bool { return time.Until(w.ExpiresAt) > 0 }); at >= 0 {
				asked = &waiting[at]
				what := strings.TrimSpace(asked.Method + " " + asked.address() + asked.Path)
				fmt.Fprintf(out, "\a%s wants %s\n", termtext.Escape(asked.SandboxID), termtext.Escape(what))
				prompt()
			}
		}
	}
}
