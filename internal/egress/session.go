package egress

import (
	"context"
	"net"
	"net/http"
	"net/netip"
	"sync"
	"sync/atomic"

	"github.com/hutchbox/hutch/internal/netpolicy"
)

// maxFlows bounds one sandbox's requests, relays and upstream connections together.
const maxFlows = 2048

// session is the gateway's side of one run of one sandbox. Nothing in it is
// shared with another sandbox, and its identity is the link that calls it.
type session struct {
	gateway     *Gateway
	project, id string
	// key is the id of the API key that answers for what the guest does.
	key    string
	ledger *ledger
	policy atomic.Pointer[netpolicy.Policy] // stored under mu

	standIns     standIns
	lookups      lookups
	certificates certificates
	requests     atomic.Int32 // in progress

	ctx    context.Context // ends with the session
	cancel context.CancelFunc
	work   sync.WaitGroup

	mu         sync.Mutex
	closed     bool
	flows      map[*flow]struct{}
	transports map[transportKind]*http.Transport
	changed    chan struct{} // closed and replaced when a verdict may have changed
	waiting    int           // for approval
}

// flow is something that a change of policy can revoke.
type flow struct {
	target netpolicy.Target
	// approved means that a person allowed this flow itself.
	approved bool
	// injection is what is put into a request. track sets it.
	injection netpolicy.Injection
	// addr and proxy are how an upstream connection was made.
	addr     netip.Addr
	proxy    *netpolicy.ParsedProxy
	upstream bool
	// stop ends it without blocking. Nothing more is sent once it returns.
	stop func()
}

func newSession(g *Gateway, project, id string, policy *netpolicy.Policy, ledger *ledger) *session {
	s := &session{gateway: g, project: project, id: id, ledger: ledger, flows: map[*flow]struct{}{}, changed: make(chan struct{})}
	s.policy.Store(policy)
	s.ctx, s.cancel = context.WithCancel(context.Background())
	return s
}

// enter registers work that Close waits for. The returned context also ends
// with the session. If ok, call leave when the work is done.
func (s *session) enter(ctx context.Context) (_ context.Context, leave func(), ok bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return nil, nil, false
	}
	s.work.Add(1)
	ctx, cancel := context.WithCancel(ctx)
	unlink := context.AfterFunc(s.ctx, cancel)
	return ctx, func() {
		unlink()
		cancel()
		s.work.Done()
	}, true
}

// decide is the policy's verdict, with the answers that people gave for good.
func (s *session) decide(t netpolicy.Target) netpolicy.Verdict {
	verdict := s.policy.Load().Decide(t)
	if verdict.Reason == netpolicy.Unapproved {
		if allow, answered := s.ledger.answer(t.Entry()); answered && allow {
			verdict.Reason = netpolicy.Approved
		} else if answered {
			verdict.Reason = refused
		}
	}
	return verdict
}

// track puts f within reach of Update. It judges f under the same lock, so no
// flow slips between a decision and a change of policy.
func (s *session) track(f *flow) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.closed {
		return net.ErrClosed
	}
	if len(s.flows) >= maxFlows {
		return &denial{f.target, netpolicy.Verdict{Reason: tooMany}}
	}
	if verdict := s.rejudge(f); !verdict.Allowed() {
		return &denial{f.target, verdict}
	}
	if f.target.Method != "" {
		f.injection = s.policy.Load().Injection(f.target)
	}
	s.flows[f] = struct{}{}
	return nil
}

func (s *session) untrack(f *flow) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.flows, f)
}

// rejudge decides whether a flow that was once allowed still is.
func (s *session) rejudge(f *flow) netpolicy.Verdict {
	policy := s.policy.Load()
	verdict := s.decide(f.target)
	if f.approved && verdict.Reason == netpolicy.Unapproved {
		verdict.Reason = netpolicy.Approved
	}
	proxy, _ := policy.Proxy()
	switch {
	case !verdict.Allowed():
		return verdict
	case !f.injection.IsZero() && !policy.Injection(f.target).Keeps(f.injection),
		f.upstream && !sameProxy(f.proxy, proxy),
		f.upstream && !f.addr.IsValid() && policy.DependsOnAddress(f.target):
		return netpolicy.Verdict{Reason: policyChanged}
	case f.addr.IsValid():
		return policy.Admit(f.target, f.addr)
	}
	return verdict
}

func sameProxy(a, b *netpolicy.ParsedProxy) bool {
	return a == b || a != nil && b != nil && a.Proxy == b.Proxy
}

// Update replaces the policy and returns once the flows that it revokes are
// closed. On error the old policy stands.
func (s *session) Update(ctx context.Context, spec netpolicy.Spec) error {
	policy, err := netpolicy.Compile(spec, s.gateway.ceiling)
	if err != nil {
		return err
	}
	revoked := map[netpolicy.Target]netpolicy.Verdict{}
	s.mu.Lock()
	s.policy.Store(policy)
	for f := range s.flows {
		if verdict := s.rejudge(f); !verdict.Allowed() {
			f.stop()
			delete(s.flows, f)
			revoked[f.target.Connection()] = verdict
		}
	}
	s.announceLocked()
	s.mu.Unlock()
	for t, verdict := range revoked {
		s.recordDecision(ctx, "revoke", t, verdict)
	}
	return nil
}

// announceLocked has the requests that wait for approval judged again.
func (s *session) announceLocked() {
	close(s.changed)
	s.changed = make(chan struct{})
}

// Close ends every flow and saves what the sandbox has used. It is idempotent.
func (s *session) Close() error {
	s.mu.Lock()
	if s.closed {
		s.mu.Unlock()
		return nil
	}
	s.closed = true
	for f := range s.flows {
		f.stop()
	}
	clear(s.flows)
	transports := s.transports
	s.mu.Unlock()
	s.cancel()
	s.work.Wait()
	for _, t := range transports {
		t.CloseIdleConnections()
	}
	return s.gateway.ledgers.release(s.ledger)
}
