package main

import (
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

// terminalLicence comes with the dashboard's terminal, which hutch embeds.
const terminalLicence = "internal/web/xterm/LICENSE"

var legalName = regexp.MustCompile(`(?i)^([a-z0-9]+[-_])?(licen[cs]e|copying|copyright|notice|patents)([-_][a-z0-9_-]+)?(\.(md|txt|rst|bsd|mit|apache2?))?$`)

// component is third-party code: a module, and the folders of it that are used.
type component struct {
	root    string
	folders map[string]bool
}

// components lists what is linked into this platform's programs, by name and version.
func (b *build) components() (map[string]component, error) {
	const format = `{{with .Module}}{{if not .Main}}{{.Path}} {{.Version}}{{"\t"}}{{.Dir}}{{"\t"}}{{$.Dir}}{{end}}{{end}}`
	listing, err := b.goTool(slices.Concat([]string{"list", "-deps", "-f", format}, b.commands())...)
	if err != nil {
		return nil, err
	}
	toolchain, err := b.goTool("env", "GOVERSION", "GOROOT")
	if err != nil {
		return nil, err
	}
	version, root, _ := strings.Cut(toolchain, "\n")
	all := map[string]component{"The Go standard library " + version: {root, map[string]bool{root: true}}}
	for line := range strings.Lines(listing) {
		fields := strings.Split(strings.TrimSpace(line), "\t")
		if len(fields) != 3 {
			continue
		}
		name, root := fields[0], fields[1]
		if _, known := all[name]; !known {
			all[name] = component{root, map[string]bool{}}
		}
		// A package may be under terms of its own, or of a folder above it.
		for dir := fields[2]; len(dir) >= len(root); dir = filepath.Dir(dir) {
			all[name].folders[dir] = true
		}
	}
	return all, nil
}

// notices gives the terms of all that the programs hold. Code with no licence
// file stops the build.
func (b *build) notices() ([]byte, error) {
	components, err := b.components()
	if err != nil {
		return nil, err
	}
	text := []byte("hutch's programs hold the third-party code below, each under the terms that follow its name.\n")
	add := func(title, source string) error {
		terms, err := os.ReadFile(source)
		text = fmt.Appendf(text, "\n%s\n%s\n%[1]s\n\n%[3]s\n", strings.Repeat("=", 78), title, strings.TrimSpace(string(terms)))
		return err
	}
	for _, name := range slices.Sorted(maps.Keys(components)) {
		c := components[name]
		found := c.legalFiles()
		if len(found) == 0 {
			return nil, fmt.Errorf("%s has no licence file in %s, so it cannot be shipped", name, c.root)
		}
		for _, source := range found {
			if err := add(name+": "+strings.TrimPrefix(source, c.root+"/"), source); err != nil {
				return nil, err
			}
		}
	}
	if b.os == "linux" {
		if err := add("xterm.js and its fit addon", terminalLicence); err != nil {
			return nil, fmt.Errorf("the dashboard's terminal is missing (%w); run `make web-assets`", err)
		}
	}
	return text, nil
}

func (c component) legalFiles() (found []string) {
	for _, dir := range slices.Sorted(maps.Keys(c.folders)) {
		entries, _ := os.ReadDir(dir) // go list has just read it
		for _, entry := range entries {
			if !entry.IsDir() && legalName.MatchString(entry.Name()) {
				found = append(found, filepath.Join(dir, entry.Name()))
			}
		}
	}
	return found
}
