package debian

import (
	"context"
	"fmt"
	"net/url"
	"os/exec"
	"regexp"
	"strings"
)

// CheckMirror says whether apt could use mirror as an address.
func CheckMirror(mirror string) error {
	u, err := url.Parse(mirror)
	if err != nil || u.Scheme != "http" && u.Scheme != "https" || u.Host == "" || strings.ContainsAny(mirror, " \t#") {
		return fmt.Errorf("%q is not the http:// or https:// address of a Debian mirror", withoutCredentials(mirror))
	}
	return nil
}

// sources returns the sources.list to build from: the given mirror, else the
// Debian mirrors that the host's apt uses. Nothing means mmdebstrap's default.
func sources(ctx context.Context, mirror, suite string) string {
	if mirror != "" {
		return fmt.Sprintf("deb %s %s main\n", mirror, suite)
	}
	targets, _ := exec.CommandContext(ctx, "apt-get", "indextargets", "--format", "$(LABEL)\t$(REPO_URI)").Output()
	return sourcesLike(string(targets), suite)
}

// sourcesLike picks Debian's own archives from lines of "label, tab, address".
func sourcesLike(targets, suite string) string {
	archives := map[string]string{}
	for line := range strings.Lines(targets) {
		label, address, _ := strings.Cut(strings.TrimSpace(line), "\t")
		if archives[label] == "" && CheckMirror(address) == nil {
			archives[label] = address
		}
	}
	if archives["Debian"] == "" {
		return ""
	}
	list := fmt.Sprintf("deb %s %s main\ndeb %[1]s %[2]s-updates main\n", archives["Debian"], suite)
	if security := archives["Debian-Security"]; security != "" {
		list += fmt.Sprintf("deb %s %s-security main\n", security, suite)
	}
	return list
}

var (
	// reachOption is a host setting that the build needs to reach a mirror. It
	// may hold a credential, so it stays out of the image.
	reachOption = regexp.MustCompile(`(?i)^Acquire::(https?::\S+|Retries|ForceIPv[46]) `)
	// dateOption is one without which a frozen mirror is refused, inside a
	// sandbox as much as during the build.
	dateOption = regexp.MustCompile(`(?i)^Acquire::Check-(Valid-Until|Date) "\w+";`)
)

// hostOptions returns the host's apt settings for the build, and for the image.
func hostOptions(ctx context.Context) (build, image string) {
	dump, _ := exec.CommandContext(ctx, "apt-config", "dump", "--no-empty", "Acquire").Output()
	return splitOptions(string(dump))
}

func splitOptions(dump string) (build, image string) {
	// The host's apt does the downloading, so it can use the host's logins in place.
	build = "Dir::Etc::netrc \"/etc/apt/auth.conf\";\nDir::Etc::netrcparts \"/etc/apt/auth.conf.d\";\n"
	for line := range strings.Lines(dump) {
		if reachOption.MatchString(line) {
			build += line
		} else if dateOption.MatchString(line) {
			image += line
		}
	}
	return build + image, image
}

var (
	credentials   = regexp.MustCompile(`://[^/\s]*@`)
	sourceOptions = regexp.MustCompile(`(?m)^deb \[[^\]]*\]`)
)

func withoutCredentials(text string) string { return credentials.ReplaceAllString(text, "://") }

// guestSources is list as a sandbox may see it.
func guestSources(list string) string {
	return sourceOptions.ReplaceAllString(withoutCredentials(list), "deb")
}
