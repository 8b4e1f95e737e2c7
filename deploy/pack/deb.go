package main

import (
	"crypto/md5"
	"fmt"
	"slices"
	"strings"
)

const control = `Package: hutch
Version: %s
Architecture: %s
Maintainer: The hutch project
Installed-Size: %d
Recommends: ca-certificates, dbus, debian-archive-keyring, git, mmdebstrap, uidmap
Section: devel
Priority: optional
Description: disposable Linux computers for AI agents
 hutch runs an agent's code in sandboxes with a gVisor kernel of their own, and
 decides on the host every packet that leaves them. It serves the E2B API, and
 needs no KVM, Docker or database.
`

const copyright = `hutch is under the Apache License, version 2.0: see LICENSE in this folder.
THIRD-PARTY-NOTICES has the terms of the other code that its programs hold.
`

// debianVersion sorts a pre-release before its release, and has no revision.
func debianVersion(version string) string {
	return strings.ReplaceAll(strings.Replace(version, "-", "~", 1), "-", ".")
}

// deb writes the format of deb(5) itself, so that any system can build it.
func (b *build) deb() ([]byte, error) {
	documents := append(slices.Clone(b.legal), file{name: "copyright", mode: 0o644, data: []byte(copyright)})
	contents := slices.Concat(b.programs.in("usr/bin"), b.unit.in("usr/lib/systemd/system"), documents.in("usr/share/doc/hutch"))
	var sums []byte
	var kibibytes int
	for _, f := range contents {
		sums = fmt.Appendf(sums, "%x  %s\n", md5.Sum(f.data), f.name)
		kibibytes += (len(f.data) + 1023) / 1024
	}
	scripts, err := readFiles(0o755, "deploy/pack/debian/postinst", "deploy/pack/debian/prerm", "deploy/pack/debian/postrm")
	if err != nil {
		return nil, err
	}
	controlTar, err := append(scripts,
		file{name: "control", mode: 0o644, data: fmt.Appendf(nil, control, debianVersion(b.version), b.arch, kibibytes)},
		file{name: "md5sums", mode: 0o644, data: sums},
	).tarGz("./", b.date)
	if err != nil {
		return nil, err
	}
	dataTar, err := contents.tarGz("./", b.date)
	if err != nil {
		return nil, err
	}
	ar := []byte("!<arch>\n")
	for _, member := range []file{{name: "debian-binary", data: []byte("2.0\n")}, {name: "control.tar.gz", data: controlTar}, {name: "data.tar.gz", data: dataTar}} {
		ar = fmt.Appendf(ar, "%-16s%-12d%-6d%-6d%-8s%-10d`\n", member.name, b.date.Unix(), 0, 0, "100644", len(member.data))
		if ar = append(ar, member.data...); len(ar)%2 == 1 {
			ar = append(ar, '\n')
		}
	}
	return ar, nil
}
