package packages

import (
	"cmp"
	"context"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"maps"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

// npmCarried are the settings that change what an install does, and hold no secret.
var npmCarried = []string{"ignore-scripts", "legacy-peer-deps", "replace-registry-host", "before", "min-release-age", "save-exact", "audit", "fund"}

const npmAudit = "/-/npm/v1/security/advisories/bulk"

type npmSettings map[string]string

func (f *finder) npm(ctx context.Context) {
	settings := f.npmSettings()
	f.roots = []byte(strings.ReplaceAll(settings["ca"], `\n`, "\n") + "\n")
	f.trust(settings["cafile"], f.env["NODE_EXTRA_CA_CERTS"])
	configured := settings["registry"] != ""
	if !configured {
		quiet := []string{"npm_config_update_notifier=false", "npm_config_logs_max=0", "COREPACK_ENABLE_NETWORK=0"}
		var err error
		if settings["registry"], _, err = f.ask(ctx, quiet, "npm", "config", "get", "registry"); err != nil {
			f.noteSilence(err)
			delete(settings, "registry")
		}
	}
	var registries []address
	var carried strings.Builder
	for _, key := range slices.Sorted(maps.Keys(settings)) {
		if slices.Contains(npmCarried, key) {
			fmt.Fprintf(&carried, "%s=%q\n", key, settings[key])
		}
		if key != "registry" && (key[0] != '@' || !strings.HasSuffix(key, ":registry")) {
			continue
		}
		if a, ok := f.address(key, settings[key]); ok {
			f.open(a, configured || key != "registry")
			f.authorize(a, a.path, a.login)
			fmt.Fprintf(&carried, "%s=%s\n", key, a.public)
			registries = append(registries, a)
		}
	}
	logins := f.npmLogins(settings, registries)
	for _, a := range registries {
		nearest := a.login
		for _, l := range logins { // shorter paths come first
			if a.within(l) && a.login.value == "" {
				nearest = l.login
			}
		}
		f.query(a, npmAudit, nearest)
	}
	if len(f.Registries) > 0 {
		f.Files["~/.npmrc"] = []byte(carried.String() + "update-notifier=false\n")
	}
}

// npmLogins handles the keys such as //host/path/:_authToken. Each names a
// registry too, since it is often a project that says which scope lives there.
func (f *finder) npmLogins(settings npmSettings, registries []address) (logins []address) {
	prefixes := map[string]bool{}
	for key := range settings {
		if at := strings.LastIndexByte(key, ':'); strings.HasPrefix(key, "//") && at > 0 {
			prefixes[key[:at]] = true
		}
	}
	for _, prefix := range slices.Sorted(maps.Keys(prefixes)) {
		l := settings.login(prefix + ":")
		a, ok := parseAddress("http:" + prefix)
		known := func(r address) bool { return r.origin() == a.origin() }
		if !slices.ContainsFunc(registries, known) {
			a, ok = parseAddress("https:" + prefix)
		}
		if !ok || l.value == "" || a.IsLoopback() && !slices.ContainsFunc(registries, known) {
			continue
		}
		a.login = l
		f.open(a, true)
		f.authorize(a, a.path, l)
		logins = append(logins, a)
	}
	return logins
}

func (s npmSettings) login(prefix string) login {
	if token := s[prefix+"_authToken"]; token != "" {
		return login{"Bearer", token}
	}
	if pair := s[prefix+"_auth"]; pair != "" {
		return login{"Basic", pair}
	}
	if password, _ := base64.StdEncoding.DecodeString(s[prefix+"_password"]); len(password) > 0 {
		return basic(s[prefix+"username"], string(password))
	}
	return login{}
}

// npmSettings lays the variables over the user's file, and that over the system's.
func (f *finder) npmSettings() npmSettings {
	variables := npmSettings{}
	for _, name := range slices.Sorted(maps.Keys(f.env)) {
		const prefix = "npm_config_"
		// Under npx or `npm run`, those in lower case repeat the project's .npmrc.
		if !strings.HasPrefix(strings.ToLower(name), prefix) || f.env["npm_execpath"] != "" && strings.HasPrefix(name, prefix) {
			continue
		}
		key := name[len(prefix):]
		if key != "" && !strings.HasPrefix(key, "//") {
			key = strings.ToLower(key[:1] + strings.ReplaceAll(key[1:], "_", "-"))
		}
		variables[key] = f.env[name]
	}
	user := f.readNpmrc(cmp.Or(variables["userconfig"], f.home(".npmrc")))
	prefix := cmp.Or(variables["prefix"], user["prefix"])
	if node := f.programs("node"); prefix == "" && len(node) > 0 {
		program, _ := filepath.EvalSymlinks(node[0])
		prefix = filepath.Dir(filepath.Dir(program))
	}
	settings := f.readNpmrc(filepath.Join(f.system, "etc/npmrc"))
	maps.Copy(settings, f.readNpmrc(cmp.Or(variables["globalconfig"], user["globalconfig"], filepath.Join(cmp.Or(prefix, f.system), "etc/npmrc"))))
	maps.Copy(settings, user)
	maps.Copy(settings, variables)
	maps.DeleteFunc(settings, func(key, value string) bool { return key == "" || value == "" })
	return settings
}

var npmVariable = regexp.MustCompile(`\$\{([^${}?]+)\??\}`)

func (f *finder) readNpmrc(path string) npmSettings {
	expand := func(text string) string {
		return npmVariable.ReplaceAllStringFunc(text, func(use string) string { return f.env[npmVariable.FindStringSubmatch(use)[1]] })
	}
	settings := npmSettings{}
	for line := range strings.Lines(f.text(path)) {
		if strings.HasPrefix(line, "[") {
			break // npm reads nothing from a section
		}
		key, value, _ := strings.Cut(line, "=")
		key, value = expand(npmWord(key)), expand(npmWord(value))
		if list, ok := strings.CutSuffix(key, "[]"); ok {
			settings[list] += value + "\n"
		} else {
			settings[key] = value
		}
	}
	// Older files have a login with no host, which is for that file's registry.
	if _, prefix, ok := strings.Cut(settings["registry"], "//"); ok && !strings.Contains(prefix, "@") {
		prefix = "//" + strings.TrimRight(prefix, "/") + "/:"
		if settings.login(prefix).value == "" {
			for _, key := range []string{"_authToken", "_auth", "username", "_password"} {
				settings[prefix+key] = settings[key]
			}
		}
	}
	return settings
}

var npmUncommented = regexp.MustCompile(`^(?:\\.|[^;#])*`)

// npmWord takes the quotes, or else the comment, off a key or a value.
func npmWord(text string) string {
	text = strings.TrimSpace(text)
	if last := len(text) - 1; last > 0 && text[0] == text[last] && (text[0] == '"' || text[0] == '\'') {
		plain := text[1:last]
		_ = json.Unmarshal([]byte(text), &plain)
		return plain
	}
	return strings.TrimSpace(strings.NewReplacer(`\;`, ";", `\#`, "#", `\\`, `\`).Replace(npmUncommented.FindString(text)))
}
