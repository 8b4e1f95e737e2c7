package agent

import (
	"cmp"
	"path/filepath"
	"strings"

	"github.com/hutchbox/hutch/internal/config"
)

// copyGitIdentity gives git the user's name and address, and nothing else of
// their config, for repositories other than the workspace's, which has its own.
func (b *builder) copyGitIdentity() {
	identity := map[string]string{}
	files := []string{filepath.Join(cmp.Or(b.host.Getenv("XDG_CONFIG_HOME"), b.hostPath(".config")), "git/config"), b.hostPath(".gitconfig")}
	if only := b.host.Getenv("GIT_CONFIG_GLOBAL"); only != "" {
		files = []string{only}
	}
	for _, file := range files {
		b.readIdentity(file, identity, 0)
	}
	text := ""
	for _, key := range []string{"name", "email"} {
		if value := identity[key]; value != "" {
			text += "\t" + key + " = " + value + "\n"
		}
	}
	if text != "" {
		b.Files[".config/git/config"] = File{Content: []byte("[user]\n" + text), Mode: 0o444}
	}
}

// readIdentity keeps each value as it is written, quotes and all.
func (b *builder) readIdentity(file string, identity map[string]string, depth int) {
	const maxIncludes = 4
	raw, _ := readFile(file, 1<<20) // git has told the user of a broken one
	section := ""
	for line := range strings.Lines(config.Decode(raw)) {
		if header, ok := strings.CutPrefix(strings.TrimSpace(line), "["); ok {
			section, line, _ = strings.Cut(header, "]")
		}
		key, value, _ := strings.Cut(line, "=")
		key, value = strings.ToLower(strings.TrimSpace(key)), strings.TrimSpace(value)
		switch {
		case strings.EqualFold(section, "user") && !strings.HasSuffix(value, `\`):
			identity[key] = value
		case strings.EqualFold(section, "include") && key == "path" && depth < maxIncludes:
			included := strings.Trim(value, `"`)
			if rest, inHome := strings.CutPrefix(included, "~/"); inHome {
				included = b.hostPath(rest)
			} else if !filepath.IsAbs(included) {
				included = filepath.Join(filepath.Dir(file), included)
			}
			b.readIdentity(included, identity, depth+1)
		}
	}
}
