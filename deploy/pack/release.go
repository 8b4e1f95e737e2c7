package main

import (
	"bytes"
	"cmp"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"strconv"
	"strings"
	"time"
)

// release is what every package of one run has in common.
type release struct {
	version, commit string
	// date is the time of each file.
	date time.Time
}

// validVersion suits a file's name, an image's tag and, once its hyphens are
// replaced, a Debian package.
var validVersion = regexp.MustCompile(`^[0-9]+\.[0-9]+\.[0-9]+(-[0-9A-Za-z][0-9A-Za-z.-]{0,79})?$`)

// describeRelease takes from git whatever version and SOURCE_DATE_EPOCH leave open.
func describeRelease(version string) (r release, err error) {
	head, gitErr := git("log", "-1", "--no-show-signature", "--format=%H %ct")
	commit, committed, _ := strings.Cut(head, " ")
	epoch := cmp.Or(os.Getenv("SOURCE_DATE_EPOCH"), committed)
	if gitErr != nil && (version == "" || epoch == "") {
		return r, fmt.Errorf("outside a git checkout, give -version and set SOURCE_DATE_EPOCH: %w", gitErr)
	}
	seconds, err := strconv.ParseUint(epoch, 10, 32)
	if err != nil {
		return r, fmt.Errorf("SOURCE_DATE_EPOCH is %q; give the seconds since 1970", epoch)
	}
	r = release{version: strings.TrimPrefix(version, "v"), commit: commit, date: time.Unix(int64(seconds), 0).UTC()}
	if version == "" {
		r.version = r.versionFromGit()
	}
	if !validVersion.MatchString(r.version) {
		return r, fmt.Errorf("%q is not a version; write it as 1.2.3 or 1.2.3-rc.1", r.version)
	}
	return r, nil
}

// versionFromGit is the commit's tag. Without one it is a pre-release of the next
// patch version, as in Go, so that it sorts between two releases.
func (r release) versionFromGit() string {
	const releases = "v[0-9]*.[0-9]*.[0-9]*"
	suffix := ""
	if changes, _ := git("status", "--porcelain"); changes != "" {
		suffix = ".dirty"
	}
	if tag, err := git("describe", "--tags", "--exact-match", "--match", releases); err == nil && suffix == "" {
		return tag[1:]
	}
	var major, minor, patch int
	last, _ := git("describe", "--tags", "--abbrev=0", "--match", releases, "--exclude", "*-*")
	if _, err := fmt.Sscanf(last, "v%d.%d.%d", &major, &minor, &patch); err == nil {
		patch++
	}
	return fmt.Sprintf("%d.%d.%d-%s-%.12s%s", major, minor, patch, r.date.Format("20060102150405"), r.commit, suffix)
}

func git(args ...string) (string, error) { return output(exec.Command("git", args...)) }

func output(cmd *exec.Cmd) (string, error) {
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	text, err := cmd.Output()
	if err != nil {
		return "", fmt.Errorf("%s: %w: %s", strings.Join(cmd.Args[:2], " "), err, bytes.TrimSpace(stderr.Bytes()))
	}
	return strings.TrimSpace(string(text)), nil
}
