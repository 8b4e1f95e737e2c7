package setup

import (
	"bytes"
	"errors"
	"io/fs"
	"maps"
	"os"
	"path"
	"slices"
	"strings"
	"syscall"
)

const (
	caName = "hutch-gateway.crt"
	caFile = "/etc/ssl/" + caName
)

// bundles are where distributions keep all their roots in one file.
var bundles = []string{
	"/etc/ssl/certs/ca-certificates.crt",
	"/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
	"/etc/pki/tls/certs/ca-bundle.crt",
	"/etc/ssl/ca-bundle.pem",
	"/etc/ssl/cert.pem",
}

// anchors are the directories from which distributions rebuild their bundles.
// The first is made if missing, for an image that installs its roots later.
var anchors = []string{
	"/usr/local/share/ca-certificates",
	"/etc/pki/ca-trust/source/anchors",
	"/etc/pki/trust/anchors",
	"/etc/ca-certificates/trust-source/anchors",
}

// Trust adds the PEM certificate ca to the system's roots. It returns the
// variables for programs that bring roots of their own.
func (r Root) Trust(ca []byte) (map[string]string, error) {
	if len(ca) == 0 {
		return nil, nil
	}
	ca = append(bytes.Clone(bytes.TrimSpace(ca)), '\n')
	errs := []error{r.write(caFile, ca, 0o644)}
	for i, dir := range anchors {
		if i == 0 || r.exists(dir) {
			errs = append(errs, ignoreReadOnly(r.write(path.Join(dir, caName), ca, 0o644)))
		}
	}

	bundle := ""
	for _, name := range bundles {
		if r.exists(name) && r.appendOnce(name, ca) == nil && bundle == "" {
			bundle = name
		}
	}
	if bundle == "" {
		bundle = bundles[0]
		errs = append(errs, r.replaceWithCopy(bundle, ca))
	}

	env := map[string]string{
		"SSL_CERT_FILE":                    bundle,
		"REQUESTS_CA_BUNDLE":               bundle,
		"GRPC_DEFAULT_SSL_ROOTS_FILE_PATH": bundle,
		"NODE_EXTRA_CA_CERTS":              caFile,
	}
	keep := `Defaults env_keep += "` + strings.Join(slices.Sorted(maps.Keys(env)), " ") + "\"\n"
	errs = append(errs, r.write("/etc/sudoers.d/hutch-trust", []byte(keep), 0o440))
	return env, errors.Join(errs...)
}

// ignoreReadOnly forgives a failure to write beneath /usr, which may be the host's.
func ignoreReadOnly(err error) error {
	if errors.Is(err, fs.ErrPermission) || errors.Is(err, syscall.EROFS) {
		return nil
	}
	return err
}

// replaceWithCopy stands in for a bundle that is missing or cannot be extended,
// with the roots of any that can be read.
func (r Root) replaceWithCopy(name string, ca []byte) error {
	var roots []byte
	for _, bundle := range bundles {
		if len(roots) == 0 {
			roots, _ = os.ReadFile(r.path(bundle))
		}
	}
	return r.write(name, withLine(roots, string(ca)), 0o644)
}
