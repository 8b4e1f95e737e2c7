// Package ca is the certificate authority with which the gateway reads TLS.
// There is one for each install, so every snapshot keeps trusting it. Only
// guests trust it, and its key never leaves the host.
package ca

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
	"encoding/pem"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"time"

	"github.com/hutchbox/hutch/internal/ids"
)

// File holds the certificate and its key, in the directory given to Open.
const File = "gateway-ca.pem"

const (
	authorityYears = 30
	leafLifetime   = 30 * 24 * time.Hour
	// clockSkew lets a guest whose clock is behind accept a new certificate.
	clockSkew = 24 * time.Hour
)

// Authority issues certificates.
type Authority struct {
	pair tls.Certificate
	// leafKey is shared by the certificates of this process. No guest sees it.
	leafKey *ecdsa.PrivateKey
	macKey  []byte
}

// Open loads the authority in dir, making it on first use. Processes that race
// to make it all get the same one.
func Open(dir string) (*Authority, error) {
	path := filepath.Join(dir, File)
	text, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		if err = create(path); err == nil {
			text, err = os.ReadFile(path)
		}
	}
	if err != nil {
		return nil, fmt.Errorf("cannot open the gateway's certificate authority: %w", err)
	}
	a := new(Authority)
	if a.pair, err = tls.X509KeyPair(text, text); err != nil {
		return nil, fmt.Errorf("%s is damaged; restore it from a backup, since saved sandboxes trust only that certificate: %w", path, err)
	}
	if a.macKey, err = x509.MarshalPKCS8PrivateKey(a.pair.PrivateKey); err != nil {
		return nil, err
	}
	if a.leafKey, err = ecdsa.GenerateKey(elliptic.P256(), rand.Reader); err != nil {
		return nil, err
	}
	return a, nil
}

// create publishes a new authority at path, unless another process has.
func create(path string) error {
	text, err := generate()
	if err != nil {
		return err
	}
	dir := filepath.Dir(path)
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	draft, err := os.CreateTemp(dir, ".draft-") // mode 0600
	if err != nil {
		return err
	}
	defer os.Remove(draft.Name())
	_, err = draft.Write(text)
	if err := errors.Join(err, draft.Sync(), draft.Close()); err != nil {
		return err
	}
	// Unlike a rename, a link never replaces the winner's file.
	if err := os.Link(draft.Name(), path); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	parent, err := os.Open(dir)
	if err != nil {
		return err
	}
	return errors.Join(parent.Sync(), parent.Close())
}

func generate() ([]byte, error) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	if err != nil {
		return nil, err
	}
	now := time.Now()
	template := &x509.Certificate{
		Subject:               pkix.Name{Organization: []string{"hutch"}, CommonName: "hutch gateway " + ids.Token(4)},
		NotBefore:             now.Add(-clockSkew),
		NotAfter:              now.AddDate(authorityYears, 0, 0),
		KeyUsage:              x509.KeyUsageCertSign | x509.KeyUsageCRLSign,
		BasicConstraintsValid: true,
		IsCA:                  true,
		MaxPathLenZero:        true,
	}
	certificate, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	if err != nil {
		return nil, err
	}
	private, err := x509.MarshalPKCS8PrivateKey(key)
	if err != nil {
		return nil, err
	}
	return append(encode("CERTIFICATE", certificate), encode("PRIVATE KEY", private)...), nil
}

func encode(kind string, der []byte) []byte {
	return pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der})
}

// PEM returns the authority's certificate, without its key.
func (a *Authority) PEM() []byte { return encode("CERTIFICATE", a.pair.Certificate[0]) }

// Issue returns a server certificate for exactly one name or address.
func (a *Authority) Issue(name string, now time.Time) (*tls.Certificate, error) {
	template := &x509.Certificate{Subject: pkix.Name{Organization: []string{"hutch"}}, DNSNames: []string{name}}
	if ip := net.ParseIP(name); ip != nil {
		template.DNSNames, template.IPAddresses = nil, []net.IP{ip}
	}
	if len(name) <= 64 { // the most that a common name may hold
		template.Subject.CommonName = name
	}
	return a.sign(template, now)
}

// Notice returns a certificate that is valid for no host, and whose subject is
// a sentence. Clients that refuse it commonly print that subject.
func (a *Authority) Notice(sentence string, now time.Time) (*tls.Certificate, error) {
	// The space and colon keep either from ever reading as a host name. git
	// prints the first common name, if it is short, and curl the last.
	commonName := asn1.ObjectIdentifier{2, 5, 4, 3}
	return a.sign(&x509.Certificate{Subject: pkix.Name{ExtraNames: []pkix.AttributeTypeAndValue{
		{Type: commonName, Value: "hutch: blocked by network policy; curl the host to see why"},
		{Type: commonName, Value: "hutch: " + sentence},
	}}}, now)
}

func (a *Authority) sign(template *x509.Certificate, now time.Time) (*tls.Certificate, error) {
	template.NotBefore, template.NotAfter = now.Add(-clockSkew), now.Add(leafLifetime)
	template.KeyUsage = x509.KeyUsageDigitalSignature
	template.ExtKeyUsage = []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth}
	template.BasicConstraintsValid = true
	der, err := x509.CreateCertificate(rand.Reader, template, a.pair.Leaf, a.leafKey.Public(), a.pair.PrivateKey)
	if err != nil {
		return nil, err
	}
	return &tls.Certificate{Certificate: [][]byte{der}, PrivateKey: a.leafKey}, nil
}

// Derive returns 32 bytes that depend on label and on this install alone, and
// that cannot be told from random without its key.
func (a *Authority) Derive(label string) []byte {
	mac := hmac.New(sha256.New, a.macKey)
	mac.Write([]byte(label))
	return mac.Sum(nil)
}
