package packages

import (
	"context"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
)

var (
	aptAssignment = regexp.MustCompile(`(?m)^(\w+)='(.*)'$`)
	aptCA         = regexp.MustCompile(`(?im)^Acquire::https::(?:\S+::)?CaInfo "(.+)";$`)
	aptCarried    = regexp.MustCompile(`(?im)^Acquire::(Check-Valid-Until|Check-Date|Languages(::)?) "\w+";$`)
	aptComment    = regexp.MustCompile(`(?m)^[ \t]*#.*\n?|[ \t]#.*`)
	aptLine       = regexp.MustCompile(`(?m)^[ \t]*deb(?:-src)?[ \t]+(?:\[[^\]]*\][ \t]*)?(\S+)`)
	aptURIs       = regexp.MustCompile(`(?im)^URIs:(.*(?:\n[ \t].*)*)`)
	aptDisabled   = regexp.MustCompile(`(?im)^Enabled:\s*(no|false)\s*$`)
	aptKeyring    = regexp.MustCompile(`(?i)signed-by[=:][ \t]*(/[^\s\]]+)`)
	aptStanzaEnd  = regexp.MustCompile(`\n[ \t]*\n`)
	urlLogin      = regexp.MustCompile(`://[^/\s]*@`)
)

// aptInSandbox has no account for downloads. It starts from this machine's list
// of installed packages, unless an earlier run of its name has left one.
const aptInSandbox = `APT::Sandbox::User "root";
APT::Update::Pre-Invoke:: "cd /var/lib/dpkg; test -e status || cp status.host status || touch status";
`

// aptFolders are those that apt and dpkg expect to find.
var aptFolders = []string{
	"/etc/apt/preferences.d", "/var/cache/apt/archives/partial", "/var/lib/apt/lists/partial",
	"/var/lib/dpkg/updates", "/var/lib/dpkg/alternatives", "/var/log/apt",
}

func (f *finder) apt(ctx context.Context) {
	answer, _, err := f.ask(ctx, nil, "apt-config", "shell",
		"sources", "Dir::Etc::sourcelist/f", "moreSources", "Dir::Etc::sourceparts/d", "logins", "Dir::Etc::netrc/f", "moreLogins", "Dir::Etc::netrcparts/d",
		"keys", "Dir::Etc::trusted/f", "moreKeys", "Dir::Etc::trustedparts/d", "installed", "Dir::State::status/f")
	if err != nil {
		f.noteSilence(err)
		return
	}
	paths := map[string]string{}
	for _, match := range aptAssignment.FindAllStringSubmatch(answer, -1) {
		paths[match[1]] = match[2]
	}
	options, _, _ := f.ask(ctx, nil, "apt-config", "dump", "--no-empty", "Acquire")
	for _, match := range aptCA.FindAllStringSubmatch(options, -1) {
		f.trust(match[1])
	}
	for i, path := range aptFiles(paths["sources"], paths["moreSources"], ".list", ".sources") {
		f.aptSources(path, strconv.Itoa(100+i)+"-"+filepath.Base(path))
	}
	if len(f.Registries) == 0 {
		clear(f.SystemFiles)
		return
	}
	for _, path := range aptFiles(paths["logins"], paths["moreLogins"], ".conf") {
		for _, entry := range parseNetrc(f.text(path)) {
			f.aptLogin(entry)
		}
	}
	for _, path := range aptFiles(paths["keys"], paths["moreKeys"], ".gpg", ".asc") {
		f.carryPublic("/etc/apt/trusted.gpg.d/"+filepath.Base(path), path)
	}
	f.carryPublic("/var/lib/dpkg/status.host", paths["installed"])
	f.SystemFiles["/var/lib/dpkg/info/format"] = []byte("1\n")
	f.SystemFiles["/etc/apt/apt.conf.d/50hutch"] = []byte(strings.Join(append(aptCarried.FindAllString(options, -1), aptInSandbox), "\n"))
	for _, dir := range aptFolders {
		f.SystemFiles[dir+"/.keep"] = nil
	}
}

// aptFiles lists a main file, and those in dir that have one of the endings.
func aptFiles(main, dir string, endings ...string) []string {
	files := []string{main}
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		for _, ending := range endings {
			if strings.HasSuffix(entry.Name(), ending) {
				files = append(files, filepath.Join(dir, entry.Name()))
			}
		}
	}
	return files
}

// aptSources opens the archives in a file of either form, and carries it in under name.
func (f *finder) aptSources(path, name string) {
	text := aptComment.ReplaceAllString(f.text(path), "")
	var uris []string
	for _, match := range aptLine.FindAllStringSubmatch(text, -1) {
		uris = append(uris, match[1])
	}
	for _, stanza := range aptStanzaEnd.Split(text, -1) {
		if match := aptURIs.FindStringSubmatch(stanza); match != nil && !aptDisabled.MatchString(stanza) {
			uris = append(uris, strings.Fields(match[1])...)
		}
	}
	if len(uris) == 0 {
		return
	}
	for _, uri := range uris {
		list, isList := strings.CutPrefix(uri, "mirror+file:")
		if !isList {
			f.aptArchive(uri)
			continue
		}
		mirrors := aptComment.ReplaceAllString(f.text(filepath.Clean(list)), "")
		for line := range strings.Lines(mirrors) {
			if words := strings.Fields(line); len(words) > 0 {
				f.aptArchive(words[0])
			}
		}
		f.SystemFiles[filepath.Clean(list)] = []byte(urlLogin.ReplaceAllString(mirrors, "://"))
	}
	for _, match := range aptKeyring.FindAllStringSubmatch(text, -1) {
		for keyring := range strings.SplitSeq(match[1], ",") {
			if !strings.HasPrefix(keyring, "/usr/") {
				f.carryPublic(keyring, keyring)
			}
		}
	}
	f.SystemFiles["/etc/apt/sources.list.d/"+name] = []byte(urlLogin.ReplaceAllString(text, "://"))
}

func (f *finder) aptArchive(uri string) {
	if strings.HasPrefix(uri, "file:") || strings.HasPrefix(uri, "cdrom:") {
		return
	}
	if a, ok := f.address("sources", uri); ok {
		f.open(a, true)
		f.authorize(a, a.path, a.login)
	}
}

// aptLogin takes a machine in the form [SCHEME://]HOST[:PORT][/PATH]. As in apt,
// no scheme means HTTPS alone, and no port means any.
func (f *finder) aptLogin(entry netrcEntry) {
	if !strings.Contains(entry.machine, "://") {
		entry.machine = "https://" + entry.machine
	}
	a, ok := parseAddress(entry.machine)
	anyPort := !strings.Contains(entry.machine, a.WithPort(a.Port))
	for _, r := range f.Registries {
		if ok && r.Scheme == a.Scheme && r.Host == a.Host && (anyPort || r.Port == a.Port) {
			f.authorize(address{Registry: r}, a.path, basic(entry.user, entry.password))
		}
	}
}

// carryPublic copies a file in, if every user of this machine may read it.
func (f *finder) carryPublic(name, path string) {
	if info, err := os.Stat(path); err == nil && info.Mode()&0o004 != 0 {
		if content := f.bytes(path); content != nil {
			f.SystemFiles[name] = content
		}
	}
}
