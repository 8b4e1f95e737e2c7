package test

import (
	"archive/tar"
	"strings"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"github.com/hutchbox/hutch/test/harness"
	"github.com/hutchbox/hutch/test/registry"
)

// The image stands in for Debian's, and its apt-get and useradd only keep a log.
func TestBaseIsBuiltFromDebiansImageWhereMmdebstrapIsMissing(t *testing.T) {
	const logger = "#!/bin/sh\necho \"${0##*/} $*\" >> /log\n"
	files := []registry.File{registry.Text("usr/bin/apt-get", logger), registry.Text("usr/sbin/useradd", logger), registry.Text("etc/apt/sources.list.d/debian.sources", "")}
	for _, dir := range []string{"etc/apt/apt.conf.d", "etc/dpkg/dpkg.cfg.d", "usr/local"} {
		files = append(files, registry.File{Header: tar.Header{Name: dir, Typeflag: tar.TypeDir}})
	}
	r := registry.Start(t)
	r.Push(t, "library/debian:trixie", registry.Image(t, v1.Config{}, registry.System(t, "cat", "rm"), registry.Layer(t, files...)))
	options := harness.Options{WithoutBase: true, Flags: []string{"--pool", "0"}, Env: []string{
		"PATH=" + harness.Dir(t), "HUTCH_REGISTRY_MIRROR=http://" + r.Host, "HUTCH_DEBIAN_MIRROR=http://me:hunter2@mirror.test/debian",
	}}
	const script = "echo $USER; cat /log /etc/apt/sources.list; echo /etc/apt/sources.list.d/*; : > /usr/local/mine"
	for way, got := range map[string]string{
		"a server":  harness.Start(t, options).Create(t, nil).Run(t, script).OK(t),
		"no server": harness.NewServer(t, options).CLI(t, "run", "--template", "base", "--", "sh", "-ec", script).OK(t),
	} {
		for _, want := range []string{"user\napt-get update", "apt-get install --yes --no-install-recommends bash sudo", "useradd --uid 1000", "deb http://mirror.test/debian trixie main\n/etc/apt/sources.list.d/*"} {
			if !strings.Contains(got, want) {
				t.Errorf("with %s, %q is missing from:\n%s", way, want, got)
			}
		}
	}
}
