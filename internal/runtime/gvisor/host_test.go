package gvisor

import (
	"log/slog"
	"slices"
	"strings"
	"testing"
)

func TestALimitThatIsLostUnexpectedlyIsLogged(t *testing.T) {
	var log strings.Builder
	r := &Runtime{log: slog.New(slog.NewTextHandler(&log, nil))}
	r.unenforced.Store(&[]string{"foreseen"})
	gaps := []string{"foreseen", "systemd gave no scope"}
	r.settleUnenforced(gaps)
	if text := log.String(); !strings.Contains(text, gaps[1]) || strings.Contains(text, gaps[0]) || !slices.Equal(r.Unenforced(), gaps) {
		t.Errorf("it logged %q and reports %q", text, r.Unenforced())
	}
}
