package debian

import (
	"fmt"
	"io"
	"slices"
	"strings"
	"testing"

	"github.com/hutchbox/hutch/internal/image"
	"github.com/hutchbox/hutch/internal/skeleton"
)

func TestMirrorIsTheSettingElseTheHostsElseTheDefault(t *testing.T) {
	if got := sources(t.Context(), "http://set.test/debian", "trixie"); got != "deb http://set.test/debian trixie main\n" {
		t.Errorf("from the setting: %q", got)
	}
	const others = "Ubuntu\thttp://ubuntu.test/\nDebian\tmirror+file:/etc/apt/mirrors/debian.list/\nDebian Backports\thttp://back.test/\n"
	got := sourcesLike(others+"Debian-Security\thttps://sec.test/\nDebian\thttp://main.test/\nDebian\thttp://later.test/\n", "trixie")
	if want := "deb http://main.test/ trixie main\ndeb http://main.test/ trixie-updates main\ndeb https://sec.test/ trixie-security main\n"; got != want {
		t.Errorf("from the host: %q", got)
	}
	if got := sourcesLike(others, "trixie"); got != "" {
		t.Errorf("from a host that has no Debian mirror: %q", got)
	}
}

func TestBadMirrorIsRefusedWithoutItsPassword(t *testing.T) {
	for _, mirror := range []string{"mirror.test/debian", "ftp://me:hunter2@mirror.test/", "http://a.test/\ndeb http://b.test/", "http://a.test/ sid"} {
		if err := CheckMirror(mirror); err == nil || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%q: %v", mirror, err)
		}
	}
}

func TestImageKeepsNoCredentialOrHostFile(t *testing.T) {
	build, forImage := splitOptions("Acquire::http::Proxy \"http://me:SECRET@proxy.test\";\nAcquire::Check-Valid-Until \"false\";\nAcquire::AllowInsecureRepositories \"1\";\n")
	if !strings.Contains(build, "proxy.test") || strings.Contains(build, "Insecure") {
		t.Errorf("the build's options: %s", build)
	}
	tree, err := image.NewStore(t.TempDir()).NewTree(image.DefaultLimits)
	if err != nil {
		t.Fatal(err)
	}
	defer tree.Close()
	err = tree.Put(
		skeleton.Entry{Path: "/etc/apt/sources.list.d/0000debian.list", Text: "deb [signed-by=/SECRET] https://me:SEC@RET@mirror.test/d trixie main\n"},
		skeleton.Entry{Path: "/etc/apt/apt.conf.d/99mmdebstrap", Text: build},
		skeleton.Entry{Path: "/etc/resolv.conf", Text: "SECRET"},
		skeleton.Entry{Path: "/etc/hostname", Text: "SECRET"})
	if err == nil {
		err = forgetHost(tree, forImage)
	}
	if err != nil {
		t.Fatal(err)
	}
	var all strings.Builder
	for names := []string{"/"}; len(names) > 0; names = names[1:] {
		for _, child := range tree.Names(names[0]) {
			names = append(names, names[0]+"/"+child)
		}
		if file, err := tree.Open(names[0]); err == nil {
			_, _ = io.Copy(&all, file)
		}
	}
	if text := all.String(); strings.Contains(text, "RET") || !strings.Contains(text, "deb https://mirror.test/d trixie main") || !strings.Contains(text, "Check-Valid-Until") {
		t.Errorf("the image holds:\n%s", text)
	}
}

func TestProgressRisesAndAFailureNamesItsFix(t *testing.T) {
	var percents []int
	log := &buildLog{report: func(_ string, percent int) { percents = append(percents, percent) }}
	for _, piece := range []string{
		"I: running apt-get update...\nGet:1 InRelease\nI: installing remaining pack", "ages inside the chroot...\n",
		"0 upgraded, 1 newly installed, 0 to remove\nGet:1 jq\nUnpacking jq\r\nSetting up jq\nSetting up more\n",
		strings.Repeat("long", 5000), "\nE: Failed to fetch http://me:hunter2@mirror.test/jq.deb\nI: removing tempdir\n",
	} {
		fmt.Fprint(log, piece)
	}
	if want := []int{0, 15, 40, 65, 90, 90}; !slices.Equal(percents, want) {
		t.Errorf("got %v, want %v", percents, want)
	}
	if text := log.explain(); !strings.Contains(text, "--debian-mirror") || !strings.Contains(text, "mirror.test/jq.deb") || strings.Contains(text, "hunter2") {
		t.Errorf("the explanation is %q", text)
	}
}
