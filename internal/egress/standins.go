package egress

import (
	"hash/crc32"
	"net/netip"
	"sync"

	"github.com/hutchbox/hutch/internal/netpolicy"
)

// standInRange holds the addresses that the gateway gives out in place of a
// name's own. It is set aside for benchmarks, and never routed.
var standInRange = netip.MustParsePrefix("198.18.0.0/16")

const maxStandIns = 4096

// standIns remembers which name each address was given out for. An address
// grants nothing: it only tells which name a connection is to be judged by.
type standIns struct {
	mu     sync.Mutex
	byName map[netpolicy.Name]netip.Addr
	byAddr map[netip.Addr]netpolicy.Name
	oldest []netpolicy.Name
}

// standInAt depends only on its arguments, so that a name usually has the same
// address in every run of a sandbox and in its forks.
func standInAt(name netpolicy.Name, attempt uint32) netip.Addr {
	n := (crc32.ChecksumIEEE([]byte(name.String())) + attempt) % (256 * 254)
	base := standInRange.Addr().As4()
	return netip.AddrFrom4([4]byte{base[0], base[1], byte(n / 254), byte(1 + n%254)})
}

// address returns name's stand-in, and whether it is new.
func (s *standIns) address(name netpolicy.Name) (netip.Addr, bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if addr, known := s.byName[name]; known {
		return addr, false
	}
	if s.byName == nil {
		s.byName, s.byAddr = map[netpolicy.Name]netip.Addr{}, map[netip.Addr]netpolicy.Name{}
	}
	if len(s.oldest) == maxStandIns {
		delete(s.byAddr, s.byName[s.oldest[0]])
		delete(s.byName, s.oldest[0])
		s.oldest = s.oldest[1:]
	}
	for attempt := uint32(0); ; attempt++ {
		if addr := standInAt(name, attempt); s.byAddr[addr].IsZero() {
			s.byName[name], s.byAddr[addr], s.oldest = addr, name, append(s.oldest, name)
			return addr, true
		}
	}
}

// name returns what addr was given out for or, failing that, whichever of the
// stated names it would be given out for.
func (s *standIns) name(addr netip.Addr, stated func() []netpolicy.Name) netpolicy.Name {
	s.mu.Lock()
	name := s.byAddr[addr]
	s.mu.Unlock()
	if name.IsZero() {
		for _, candidate := range stated() {
			if standInAt(candidate, 0) == addr {
				return candidate
			}
		}
	}
	return name
}
