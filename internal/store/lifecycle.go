package store

import (
	"encoding/base64"
	"encoding/json"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/hutchbox/hutch/internal/fault"
	"github.com/hutchbox/hutch/internal/sandbox"
)

// Sealer encrypts a record, bound to a label.
type Sealer interface {
	Seal(plain []byte, label string) []byte
	Open(sealed []byte, label string) ([]byte, error)
}

// Lifecycle implements sandbox.Store. Records hold tokens, variables and
// injected headers, so they are sealed.
type Lifecycle struct {
	db     *Store
	sealer Sealer
}

var _ sandbox.Store = (*Lifecycle)(nil)

// Lifecycle returns the part of the store that keeps sandboxes and snapshots.
func (s *Store) Lifecycle(sealer Sealer) *Lifecycle { return &Lifecycle{db: s, sealer: sealer} }

func (l *Lifecycle) seal(record any, id string) ([]byte, error) {
	plain, err := json.Marshal(record)
	if err != nil {
		return nil, err
	}
	return l.sealer.Seal(plain, id), nil
}

func unseal[T any](l *Lifecycle, sealed []byte, id string) (record T, err error) {
	plain, err := l.sealer.Open(sealed, id)
	if err == nil {
		err = json.Unmarshal(plain, &record)
	}
	if err != nil {
		return record, fmt.Errorf("cannot read the record of %s: %w", id, err)
	}
	return record, nil
}

// records scans rows of (id, record).
func records[T any](l *Lifecycle) func(row) (T, error) {
	return func(r row) (record T, err error) {
		var (
			id     string
			sealed []byte
		)
		if err := r.Scan(&id, &sealed); err != nil {
			return record, err
		}
		return unseal[T](l, sealed, id)
	}
}

// position is a place in a listing that is ordered by time and then by key.
type position struct {
	at  int64
	key string
}

func cursorAt(at time.Time, key string) string {
	return base64.RawURLEncoding.EncodeToString(fmt.Appendf(nil, "%d %s", nanos(at), key))
}

func parseCursor(cursor string) (position, error) {
	text, decodeErr := base64.RawURLEncoding.DecodeString(cursor)
	at, key, _ := strings.Cut(string(text), " ")
	n, err := strconv.ParseInt(at, 10, 64)
	if decodeErr != nil || err != nil {
		return position{}, fault.New(fault.Invalid, "nextToken is not one that this server gave; start again without it")
	}
	return position{at: n, key: key}, nil
}

// pageSize is the most items in one page.
const pageSize = 100

func limitOf(p sandbox.Page) int {
	if p.Limit < 1 || p.Limit > pageSize {
		return pageSize
	}
	return p.Limit
}
