package auth

import (
	"sync"
	"time"

	"github.com/hutchbox/hutch/internal/fault"
	"github.com/hutchbox/hutch/internal/ids"
)

const (
	codeLife    = 5 * time.Minute
	sessionLife = 12 * time.Hour
	// maxPasses bounds one key's codes, and apart from them its sessions.
	maxPasses = 64
)

// Pass is a secret that stands for a key for a while: a sign-in code, or the
// token of the session that a code is traded for. Passes are kept in memory only.
type Pass struct {
	Text      string
	ExpiresAt time.Time
}

type livePass struct {
	key       liveKey
	expiresAt time.Time
	// ended is closed once the pass has expired, been withdrawn or lost its key.
	ended chan struct{}
}

// passes holds passes by their hashes. The zero value is empty.
type passes struct {
	mu     sync.Mutex
	byHash map[string]livePass
}

// issue makes a pass, and withdraws the key's oldest if it has too many.
func (p *passes) issue(key liveKey, prefix string, life time.Duration) Pass {
	pass := Pass{Text: prefix + ids.Token(20), ExpiresAt: time.Now().Add(life)}
	sum, live := hash(pass.Text), livePass{key, pass.ExpiresAt, make(chan struct{})}
	p.mu.Lock()
	defer p.mu.Unlock()
	held, oldest := 0, ""
	for other, o := range p.byHash {
		if o.key.ID == key.ID {
			if held++; oldest == "" || o.expiresAt.Before(p.byHash[oldest].expiresAt) {
				oldest = other
			}
		}
	}
	if held >= maxPasses {
		p.dropLocked(oldest)
	}
	if p.byHash == nil {
		p.byHash = map[string]livePass{}
	}
	p.byHash[sum] = live
	go func() {
		select {
		case <-live.ended:
		case <-key.revoked:
		case <-time.After(life):
		}
		p.take(sum)
	}()
	return pass
}

func (p *passes) find(sum string) (livePass, bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	live, ok := p.byHash[sum]
	return live, ok && live.valid()
}

// take withdraws a pass. Of racing callers, one gets it.
func (p *passes) take(sum string) (livePass, bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	live, ok := p.byHash[sum]
	if ok {
		p.dropLocked(sum)
	}
	return live, ok && live.valid()
}

func (p *passes) dropLocked(sum string) {
	close(p.byHash[sum].ended)
	delete(p.byHash, sum)
}

// valid goes by the wall clock, which unlike a timer runs while a laptop sleeps.
func (l livePass) valid() bool {
	select {
	case <-l.key.revoked:
		return false
	default:
		return time.Now().Before(l.expiresAt.Round(0))
	}
}

// NewCode returns a sign-in code for the key with this text. A session gets
// none, or it could renew itself for ever.
func (r *Registry) NewCode(keyText string) (Pass, error) {
	r.mu.RLock()
	key, ok := r.keys[hash(keyText)]
	r.mu.RUnlock()
	if !ok {
		return Pass{}, fault.New(fault.Forbidden, "a session cannot make a sign-in code; send an API key")
	}
	return r.codes.issue(key, "hsc_", codeLife), nil
}

// SignIn trades a code, once, for a session whose token Authenticate takes in
// place of the key.
func (r *Registry) SignIn(code string) (Key, Pass, error) {
	live, ok := r.codes.take(hash(code))
	if !ok {
		return Key{}, Pass{}, fault.New(fault.Unauthenticated, "the sign-in link has been used or has expired; `hutch dashboard` prints a new one")
	}
	return live.key.Key, r.sessions.issue(live.key, "hss_", sessionLife), nil
}

// SignOut ends the session with this token.
func (r *Registry) SignOut(token string) error {
	if _, ok := r.sessions.take(hash(token)); !ok {
		return fault.New(fault.Invalid, "this is a key and not a session; to end a key, revoke it")
	}
	return nil
}
