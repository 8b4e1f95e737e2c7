package debian

import (
	"context"
	"fmt"
	"slices"
	"strings"
)

// Script returns the shell commands that turn Debian's own container image into
// system. They are for a sandbox, and so hold none of the host's credentials.
func (b Builder) Script(ctx context.Context, system System) ([]string, error) {
	if b.Mirror != "" {
		if err := CheckMirror(b.Mirror); err != nil {
			return nil, fmt.Errorf("--debian-mirror: %w", err)
		}
	}
	_, aptOptions := hostOptions(ctx)
	write := func(name, text string) string { return fmt.Sprintf("printf %%s %s > %s", quote(text), name) }
	setUp := []string{
		write("/etc/dpkg/dpkg.cfg.d/90hutch", strings.Join(dpkgOptions, "\n")+"\n"),
		write("/etc/apt/apt.conf.d/90hutch", "Acquire::Languages \"none\";\n"+aptOptions),
	}
	if list := sources(ctx, b.Mirror, system.Suite); list != "" {
		setUp = append(setUp, "rm -f /etc/apt/sources.list.d/*", write("/etc/apt/sources.list", guestSources(list)))
	}
	install := []string{
		"export DEBIAN_FRONTEND=noninteractive",
		"apt-get update --error-on=any",
		"apt-get install --yes --no-install-recommends " + strings.Join(system.Packages, " "),
		"apt-get distclean",
	}
	return slices.Concat([]string{strings.Join(setUp, " && "), strings.Join(install, " && ")}, system.Commands), nil
}

func quote(text string) string { return "'" + strings.ReplaceAll(text, "'", `'\''`) + "'" }
