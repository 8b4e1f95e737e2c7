package main

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
)

const versionPackage = "github.com/hutchbox/hutch/internal/version"

// build is one platform's programs, and what is shipped with them.
type build struct {
	release
	os, arch string
	// programs and legal are named without a folder. unit is empty for macOS.
	programs, legal, unit files
}

func (b *build) name() string { return fmt.Sprintf("hutch_%s_%s_%s", b.version, b.os, b.arch) }

// commands are the packages to build. Only the client commands run on macOS.
func (b *build) commands() []string {
	if b.os != "linux" {
		return []string{"./cmd/hutch"}
	}
	return []string{"./cmd/..."}
}

// goTool overrides each setting of the builder's that would change the programs.
// They carry no stamp from git, so that a release that leaves the runtime alone
// ships the same runtime build.
func (b *build) goTool(args ...string) (string, error) {
	cmd := exec.Command("go", args...)
	cmd.Env = append(os.Environ(), "GOOS="+b.os, "GOARCH="+b.arch, "CGO_ENABLED=0", "GOAMD64=v1", "GOARM64=v8.0",
		"GOFLAGS=-trimpath -buildvcs=false", "GOEXPERIMENT=", "GOFIPS140=off", "GOWORK=off")
	return output(cmd)
}

func (r release) build(platform string) (*build, error) {
	b := &build{release: r}
	b.os, b.arch, _ = strings.Cut(platform, "/")
	dir, err := os.MkdirTemp("", "hutch-pack-")
	if err != nil {
		return nil, err
	}
	defer os.RemoveAll(dir)
	// The build id is a hash of these flags too, so it is left out.
	link := fmt.Sprintf("-s -w -buildid= -X %s.release=%s -X %[1]s.commit=%[3]s", versionPackage, r.version, r.commit)
	if b.os == "darwin" {
		link = strings.Replace(link, " -buildid=", "", 1) // macOS wants the UUID that is made from it
	}
	if _, err := b.goTool(slices.Concat([]string{"build", "-ldflags=" + link, "-o", dir + "/"}, b.commands())...); err != nil {
		return nil, err
	}
	built, _ := filepath.Glob(filepath.Join(dir, "*"))
	if b.programs, err = readFiles(0o755, built...); err != nil {
		return nil, err
	}
	if b.os == "linux" {
		if b.unit, err = readFiles(0o644, "deploy/hutch.service"); err != nil {
			return nil, err
		}
	}
	if b.legal, err = readFiles(0o644, "LICENSE"); err != nil {
		return nil, err
	}
	notices, err := b.notices()
	b.legal = append(b.legal, file{name: "THIRD-PARTY-NOTICES", mode: 0o644, data: notices})
	return b, err
}

// tarball holds one folder, named as the file is.
func (b *build) tarball() ([]byte, error) {
	return slices.Concat(b.programs.in("bin"), b.legal, b.unit).in(b.name()).tarGz("", b.date)
}
