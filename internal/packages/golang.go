package packages

import (
	"cmp"
	"context"
	"encoding/json"
	"regexp"
	"strings"
)

var (
	goSettings = []string{"GOPROXY", "GOSUMDB", "GOPRIVATE", "GONOPROXY", "GONOSUMDB"}
	// goProxy is one item of GOPROXY, and the separator that says when to try the next.
	goProxy = regexp.MustCompile(`([^,|]+)([,|]?)`)
)

func (f *finder) golang(ctx context.Context) {
	settings := map[string]string{}
	answer, _, err := f.ask(ctx, []string{"GOTOOLCHAIN=local", "GOFLAGS=", "GOWORK=off"}, "go", append([]string{"env", "-json"}, goSettings...)...)
	if err == nil {
		err = json.Unmarshal([]byte(answer), &settings)
	}
	if err != nil {
		f.noteSilence(err)
		for _, name := range goSettings {
			settings[name] = f.env[name]
		}
	}
	var proxies string
	for _, item := range goProxy.FindAllStringSubmatch(settings["GOPROXY"], -1) {
		proxy, separator := strings.TrimSpace(item[1]), item[2]
		if proxy == "direct" || proxy == "off" {
			proxies += proxy + separator
		} else if public := f.goServer("GOPROXY", proxy); public != "" {
			proxies += public + separator
		}
	}
	settings["GOPROXY"] = strings.TrimRight(proxies, ",|")
	// The checksum database is NAME[+KEY] [URL].
	switch words := strings.Fields(settings["GOSUMDB"]); {
	case len(f.Registries) == 0 && len(words) > 1:
		settings["GOSUMDB"] = words[0]
	case len(words) > 1:
		settings["GOSUMDB"] = strings.TrimSpace(words[0] + " " + f.goServer("GOSUMDB", words[1]))
	case len(f.Registries) > 0 && len(words) == 1 && words[0] != "off":
		name, _, _ := strings.Cut(words[0], "+")
		f.goServer("GOSUMDB", name)
	}
	for name, value := range settings {
		if value != "" {
			f.Env[name] = value
		}
	}
}

// goServer opens a server, and returns its address less any login.
func (f *finder) goServer(setting, text string) string {
	if strings.HasPrefix(text, "file:") || text == "" {
		return ""
	}
	if !strings.Contains(text, "://") {
		text = "https://" + text
	}
	a, ok := f.address(setting, text)
	if !ok {
		return ""
	}
	f.open(a, true)
	if a.Scheme == "https" { // go sends no login over plain HTTP
		f.authorize(a, a.path, cmp.Or(a.login, f.netrcLogin(a)))
	}
	return a.public
}
