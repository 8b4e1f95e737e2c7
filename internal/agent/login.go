package agent

import (
	"bytes"
	"cmp"
	"context"
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/gofrs/flock"
	"github.com/google/renameio/v2"

	"github.com/hutchbox/hutch/internal/fault"
)

const (
	// renewAhead is less than the agents' own margins, so one that runs on the host
	// renews first.
	renewAhead   = time.Minute
	renewTimeout = 30 * time.Second
	// renewPause keeps a guest's requests from hammering a server that refuses.
	renewPause = 30 * time.Second
)

// login is a subscription's token, in the file where the host's agent keeps it.
// A refresh token works once, so that file stays the only copy: it is read for
// each request, and a renewal is written back to it.
type login struct {
	file, key string
	how       Renewal
	client    *http.Client
	hint      string

	mu sync.Mutex
	// refused is the outcome of the last renewal, at refusedAt.
	refused   error
	refusedAt time.Time
}

func (l *login) settle() {
	l.mu.Lock()
	defer l.mu.Unlock()
}

func (l *login) token(ctx context.Context) (string, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	document, err := readDocument(l.file)
	if err == nil && l.isDue(document) {
		if time.Since(l.refusedAt) > renewPause {
			// A guest that hangs up must not cost the user their new refresh token.
			ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), renewTimeout)
			defer cancel()
			document, l.refused = l.renew(ctx)
			l.refusedAt = time.Now()
		}
		err = l.refused
	}
	token := textAt(document, l.key)
	if err == nil && token == "" {
		err = errors.New("it is gone")
	}
	if err != nil {
		return "", fault.New(fault.Invalid, "cannot use the agent's login (%v); %s", err, cmp.Or(l.hint, "log in again"))
	}
	return token, nil
}

func (l *login) isDue(document table) bool {
	var claims struct {
		Expires int64 `json:"exp"`
	}
	if l.how.Expires != "" {
		number, _ := lookup(document, l.how.Expires).(json.Number)
		milliseconds, _ := number.Float64()
		claims.Expires = int64(milliseconds / 1000)
	} else if parts := strings.Split(textAt(document, l.key), "."); len(parts) == 3 {
		text, _ := base64.RawURLEncoding.DecodeString(parts[1])
		_ = json.Unmarshal(text, &claims) // a token that names no end is used as it is
	}
	return claims.Expires != 0 && time.Until(time.Unix(claims.Expires, 0)) < renewAhead
}

func (l *login) renew(ctx context.Context) (table, error) {
	file, err := filepath.EvalSymlinks(l.file)
	if err != nil {
		return nil, err
	}
	// Other runs may be here too. The folder is locked, as the file is replaced.
	lock := flock.New(filepath.Dir(file), flock.SetFlag(os.O_RDONLY))
	if _, err := lock.TryLockContext(ctx, 20*time.Millisecond); err != nil {
		return nil, err
	}
	defer func() { _ = lock.Unlock() }()
	document, err := readDocument(file)
	if err != nil || !l.isDue(document) {
		return document, err
	}
	// The old token is not spent until the new one has somewhere to go.
	next, err := renameio.NewPendingFile(file, renameio.WithPermissions(0o600), renameio.WithTempDir(filepath.Dir(file)))
	if err != nil {
		return nil, err
	}
	defer func() { _ = next.Cleanup() }()
	if err := giveToOwner(next.File, file); err != nil {
		return nil, err
	}
	granted, err := l.ask(ctx, textAt(document, l.how.RefreshToken))
	if err != nil {
		return nil, err
	}
	if latest, err := readDocument(file); err == nil && textAt(latest, l.key) != "" {
		document = latest
	}
	l.record(document, granted)
	content, err := encodeDocument(file, document)
	if err == nil {
		_, err = next.Write(content)
	}
	if err == nil {
		err = next.CloseAtomicallyReplace()
	}
	return document, err
}

// grant is an OAuth server's answer.
type grant struct {
	AccessToken  string `json:"access_token"`
	RefreshToken string `json:"refresh_token"`
	IDToken      string `json:"id_token"`
	ExpiresIn    int64  `json:"expires_in"`
}

func (l *login) ask(ctx context.Context, refreshToken string) (granted grant, err error) {
	if refreshToken == "" {
		return granted, errors.New("it has expired")
	}
	body, _ := json.Marshal(map[string]string{"grant_type": "refresh_token", "refresh_token": refreshToken, "client_id": l.how.Client})
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, l.how.URL, bytes.NewReader(body))
	if err != nil {
		return granted, err
	}
	request.Header.Set("Content-Type", "application/json")
	client := *l.client
	client.CheckRedirect = func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse }
	reply, err := client.Do(request)
	if err != nil {
		return granted, fmt.Errorf("it has expired, and %s cannot be reached to renew it", request.URL.Host)
	}
	defer reply.Body.Close()
	if reply.StatusCode != http.StatusOK || json.NewDecoder(io.LimitReader(reply.Body, 1<<20)).Decode(&granted) != nil || granted.AccessToken == "" {
		return granted, fmt.Errorf("it has expired, and %s did not renew it: status %d", request.URL.Host, reply.StatusCode)
	}
	return granted, nil
}

func (l *login) record(document table, granted grant) {
	now := time.Now()
	for key, value := range map[string]any{
		l.key: granted.AccessToken, l.how.RefreshToken: granted.RefreshToken, l.how.IDToken: granted.IDToken,
		l.how.Expires: now.Add(time.Duration(cmp.Or(granted.ExpiresIn, 3600)) * time.Second).UnixMilli(),
		l.how.Renewed: now.UTC().Format(time.RFC3339),
	} {
		if holder, last := holderOf(document, key); holder != nil && key != "" && value != "" {
			holder[last] = value
		}
	}
}

// giveToOwner keeps root, as under sudo, from taking a user's file from them.
func giveToOwner(next *os.File, old string) error {
	var st syscall.Stat_t
	if err := syscall.Stat(old, &st); err != nil || os.Geteuid() != 0 {
		return err
	}
	return next.Chown(int(st.Uid), int(st.Gid))
}
