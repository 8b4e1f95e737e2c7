// Package setup fits an image's files to life in a sandbox. Every step may be
// repeated, keeps what the user added, and writes nothing that is already right,
// so that a sandbox whose disk is full still boots.
package setup

import (
	"bytes"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/hutchbox/hutch/internal/guest/account"
	"github.com/hutchbox/hutch/internal/guestapi"
)

// Root is the directory that holds the image: "/", except in tests.
type Root string

// Directories makes what programs take for granted and small images lack.
func (r Root) Directories() error {
	if _, err := os.Stat(r.path("/tmp")); err != nil {
		if err := os.Mkdir(r.path("/tmp"), 0o755); err != nil {
			return err
		}
		if err := os.Chmod(r.path("/tmp"), 0o777|fs.ModeSticky); err != nil {
			return err
		}
	}
	return os.MkdirAll(r.path("/etc"), 0o755)
}

// Network names the machine and points its resolver at the gateway.
func (r Root) Network(hostname string) error {
	hosts, _ := os.ReadFile(r.path("/etc/hosts"))
	var names []string
	for line := range strings.Lines(string(hosts)) {
		line, _, _ = strings.Cut(line, "#")
		names = append(names, strings.Fields(line)...)
	}
	if !slices.Contains(names, "localhost") {
		hosts = withLine(hosts, "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n")
	}
	if !slices.Contains(names, hostname) {
		hosts = withLine(hosts, "127.0.0.1\t"+hostname+"\n")
	}
	return errors.Join(
		r.write("/etc/hosts", hosts, 0o644),
		r.write("/etc/hostname", []byte(hostname+"\n"), 0o644),
		r.write("/etc/resolv.conf", []byte("nameserver "+guestapi.GatewayAddr.String()+"\n"), 0o644),
	)
}

const restorePath = `if [ -n "${` + account.PathCopy + `-}" ]; then export PATH="$` + account.PathCopy + `"; fi # added by hutch` + "\n"

// LoginPath makes login shells restore PATH from account.PathCopy, if the
// image's profile overwrites it, and reports whether it does.
func (r Root) LoginPath() (bool, error) {
	profile, _ := os.ReadFile(r.path("/etc/profile"))
	overwrites := false
	for line := range strings.Lines(string(profile)) {
		line = strings.TrimPrefix(strings.TrimSpace(line), "export ")
		if strings.HasPrefix(line, "PATH=") && !strings.Contains(line, "$PATH") && !strings.Contains(line, "${PATH") {
			overwrites = true
		}
	}
	switch {
	case !overwrites:
		return false, nil
	case bytes.Contains(profile, []byte("/etc/profile.d")):
		// It comes first, so that the image's own scripts can still add to PATH.
		return true, r.write("/etc/profile.d/00-hutch-path.sh", []byte(restorePath), 0o644)
	}
	return true, r.appendOnce("/etc/profile", []byte(restorePath))
}

func (r Root) path(name string) string { return filepath.Join(string(r), name) }

func (r Root) exists(name string) bool {
	_, err := os.Stat(r.path(name))
	return err == nil
}

// write replaces a file, or the link in its place, unless it holds content already.
func (r Root) write(name string, content []byte, mode fs.FileMode) error {
	path := r.path(name)
	if old, err := os.ReadFile(path); err == nil && bytes.Equal(old, content) {
		return nil
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	_ = os.Remove(path)
	return os.WriteFile(path, content, mode)
}

// appendOnce adds text to an existing file, unless it is there already.
func (r Root) appendOnce(name string, text []byte) error {
	old, err := os.ReadFile(r.path(name))
	if err != nil || bytes.Contains(old, bytes.TrimSpace(text)) {
		return err
	}
	file, err := os.OpenFile(r.path(name), os.O_WRONLY|os.O_APPEND, 0)
	if err != nil {
		return err
	}
	_, err = file.Write(withLine(old, string(text))[len(old):])
	return errors.Join(err, file.Close())
}

func withLine(text []byte, line string) []byte {
	if len(text) > 0 && text[len(text)-1] != '\n' {
		text = append(text, '\n')
	}
	return append(text, line...)
}

// unsandboxedChromium checks for itself, since a build may carry it to another tier.
const unsandboxedChromium = `grep -qs ` + guestapi.SharedKernel + ` /proc/1/cmdline && CHROMIUM_FLAGS="$CHROMIUM_FLAGS --no-sandbox" || true` + "\n"

// Chromium lets the desktop template's browser start in a container, which
// allows none of the namespaces that the browser's own sandbox needs.
func (r Root) Chromium() error {
	if !r.exists("/etc/chromium.d/hutch") {
		return nil
	}
	return r.write("/etc/chromium.d/hutch-container", []byte(unsandboxedChromium), 0o644)
}
