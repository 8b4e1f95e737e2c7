package packages

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"os"
	"path"
	"path/filepath"
	"strings"
)

// pipQuestion prints pip's own index, the host of that index's files, and the
// folder of its site-wide settings.
const pipQuestion = `import sys
from pip._internal.models.index import PyPI
print(PyPI.simple_url, PyPI.file_storage_domain, sys.prefix, sep="\n")`

func (f *finder) pip(ctx context.Context) {
	var usualIndex, usualFiles, site string
	for _, python := range f.programs("python3") {
		answer, _, err := f.ask(ctx, nil, python, "-I", "-c", pipQuestion)
		if lines := strings.Split(answer, "\n"); err == nil && len(lines) == 3 {
			usualIndex, usualFiles, site = lines[0], "https://"+lines[1], filepath.Join(lines[2], "pip.conf")
			break
		}
	}
	settings := f.pipSettings(site)
	f.trust(settings["cert"], cmp.Or(f.env["REQUESTS_CA_BUNDLE"], f.env["CURL_CA_BUNDLE"]))
	usual, _ := parseAddress(usualIndex)
	settings["index-url"] = cmp.Or(settings["index-url"], usualIndex)
	carried := "[global]\ndisable-pip-version-check = true\n"
	for _, key := range []string{"index-url", "extra-index-url", "find-links"} {
		var public []string
		for _, value := range strings.Fields(settings[key]) {
			if key == "find-links" && !strings.HasPrefix(value, "http") {
				continue // a folder on this machine
			}
			a, ok := f.address(key, value)
			if !ok {
				continue
			}
			isUsual := a.origin() == usual.origin()
			f.open(a, !isUsual)
			if files, ok := parseAddress(usualFiles); ok && isUsual {
				f.open(files, false)
			} else {
				f.authorize(a, pipRoot(a.path), cmp.Or(a.login, f.netrcLogin(a)))
			}
			public = append(public, a.public)
		}
		if len(public) > 0 {
			carried += fmt.Sprintf("%s = %s\n", key, strings.Join(public, " "))
		}
	}
	if hosts := strings.Fields(settings["trusted-host"]); len(hosts) > 0 {
		carried += fmt.Sprintf("trusted-host = %s\n", strings.Join(hosts, " "))
	}
	if len(f.Registries) > 0 {
		f.Files["/etc/pip.conf"] = []byte(carried)
	}
}

// pipRoot is the folder beneath which servers keep both an index and its files.
func pipRoot(index string) string {
	if before, _, ok := strings.Cut(index, "/_packaging/"); ok {
		// Such a server links to files by the ids of the project and the feed.
		organization, _, _ := strings.Cut(strings.TrimPrefix(before, "/"), "/")
		return "/" + organization
	}
	if strings.HasSuffix(index, "simple") || strings.HasSuffix(index, ".html") {
		return path.Dir(index)
	}
	return index
}

// pipSettings returns what `pip install` would use, in pip's order.
func (f *finder) pipSettings(site string) map[string]string {
	var files []string
	for _, dir := range filepath.SplitList(cmp.Or(f.env["XDG_CONFIG_DIRS"], filepath.Join(f.system, "etc/xdg"))) {
		files = append(files, filepath.Join(dir, "pip/pip.conf"))
	}
	files = append(files, filepath.Join(f.system, "etc/pip.conf"))
	chosen := f.env["PIP_CONFIG_FILE"]
	if f.bytes(chosen) == nil {
		files = append(files, f.home(".pip/pip.conf"), f.configHome("pip/pip.conf"))
	}
	if files = append(files, site, chosen); chosen == os.DevNull {
		files = nil
	}
	sections := map[string]map[string]string{"global": {}, "install": {}}
	for _, file := range files {
		readPipConf(f.text(file), sections)
	}
	settings := sections["global"]
	maps.Copy(settings, sections["install"])
	for name, value := range f.env {
		if key, ok := strings.CutPrefix(name, "PIP_"); ok {
			settings[pipKey(key)] = value
		}
	}
	return settings
}

func pipKey(text string) string {
	return strings.TrimPrefix(strings.ReplaceAll(strings.ToLower(strings.TrimSpace(text)), "_", "-"), "--")
}

// readPipConf reads Python's INI form into those sections that are there already.
func readPipConf(text string, sections map[string]map[string]string) {
	var section map[string]string
	key, keyIndent := "", 0
	for line := range strings.Lines(text) {
		content := strings.TrimSpace(line)
		indent, separator := strings.Index(line, content), strings.IndexAny(content, "=:")
		switch {
		case content == "" || content[0] == '#' || content[0] == ';':
		case key != "" && indent > keyIndent:
			section[key] = strings.TrimSpace(section[key] + " " + content)
		case content[0] == '[':
			name, _, _ := strings.Cut(content[1:], "]")
			if section, key = sections[name], ""; section == nil {
				section = map[string]string{}
			}
		case section != nil && separator > 0:
			key, keyIndent = pipKey(content[:separator]), indent
			section[key] = strings.TrimSpace(content[separator+1:])
		}
	}
}
