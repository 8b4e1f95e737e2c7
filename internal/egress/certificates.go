package egress

import (
	"context"
	"crypto/tls"
	"sync"
	"time"

	"golang.org/x/time/rate"
)

// What one sandbox may ask of the certificate authority.
const (
	certificatesPerSecond = 50
	certificateBurst      = 100
	maxCertificates       = 256
	certificateFresh      = 24 * time.Hour
)

type certificates struct {
	mu      sync.Mutex
	limiter *rate.Limiter
	issued  map[string]issuedCertificate
}

type issuedCertificate struct {
	*tls.Certificate
	at time.Time
}

// get returns the certificate for subject, making it with sign if need be.
func (c *certificates) get(ctx context.Context, subject string, now time.Time, sign func(string, time.Time) (*tls.Certificate, error)) (*tls.Certificate, error) {
	c.mu.Lock()
	if c.limiter == nil {
		c.limiter = rate.NewLimiter(certificatesPerSecond, certificateBurst)
	}
	known, found := c.issued[subject]
	c.mu.Unlock()
	if found && now.Sub(known.at) < certificateFresh {
		return known.Certificate, nil
	}
	if err := c.limiter.Wait(ctx); err != nil {
		return nil, err
	}
	certificate, err := sign(subject, now)
	if err != nil {
		return nil, err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.issued == nil || len(c.issued) >= maxCertificates {
		c.issued = map[string]issuedCertificate{}
	}
	c.issued[subject] = issuedCertificate{certificate, now}
	return certificate, nil
}
