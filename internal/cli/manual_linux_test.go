package cli

import (
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/hutchbox/hutch/internal/config"
)

var update = flag.Bool("update", false, "rewrite the table in docs/settings.md")

const (
	settingsPage = "../../docs/settings.md"
	updateWith   = "go test ./internal/cli -run Manual -update"
)

func readPage(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

func settingsTable() string {
	cell := strings.NewReplacer("|", `\|`, "<", `\<`, "*", `\*`, "~", `\~`)
	table := "| Setting | Default | Meaning |\n|---|---|---|\n"
	newServerSettings().flags.VisitAll(func(f *pflag.Flag) {
		form, usage := pflag.UnquoteUsage(f)
		value := strings.Trim(f.DefValue, "[]")
		if f.Value.Type() == "duration" && value != "0s" {
			var d duration
			_ = d.Set(value)
			value = d.String()
		}
		if value != "" {
			value = "`" + value + "`"
		}
		name := strings.ReplaceAll(strings.TrimSpace(f.Name+" "+form), "|", `\|`)
		table += fmt.Sprintf("| `%s` | %s | %s |\n", name, value, cell.Replace(usage))
	})
	return table
}

func TestManualListsEverySetting(t *testing.T) {
	const marker = updateWith + " -->\n"
	page := readPage(t, settingsPage)
	prose, _, _ := strings.Cut(page, marker)
	switch want := prose + marker + "\n" + settingsTable(); {
	case page == want:
	case *update:
		if err := os.WriteFile(settingsPage, []byte(want), 0o644); err != nil {
			t.Fatal(err)
		}
	default:
		t.Errorf("docs/settings.md is out of step with the flags; run: %s", updateWith)
	}
}

func TestManualsSettingsFileLoads(t *testing.T) {
	_, example, _ := strings.Cut(readPage(t, settingsPage), "```toml\n")
	example, _, _ = strings.Cut(example, "```")
	file := filepath.Join(t.TempDir(), "config.toml")
	if err := os.WriteFile(file, []byte(example), 0o600); err != nil {
		t.Fatal(err)
	}
	settings := newServerSettings()
	if err := config.Load(settings.flags, config.Source{File: file}); err != nil || len(settings.Egress.Hosts) != 1 {
		t.Errorf("%v, with hosts %q", err, settings.Egress.Hosts)
	}
}

func TestManualNamesEveryCommand(t *testing.T) {
	page := readPage(t, "../../docs/cli.md")
	var visit func(*cobra.Command)
	visit = func(cmd *cobra.Command) {
		if !cmd.HasSubCommands() && !strings.Contains(page, "`"+cmd.CommandPath()+"`") {
			t.Errorf("docs/cli.md does not name `%s`", cmd.CommandPath())
		}
		for _, child := range cmd.Commands() {
			visit(child)
		}
	}
	visit(newRoot())
}
