package mcp

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hutchbox/hutch/internal/apiv1"
	"github.com/hutchbox/hutch/internal/client"
	"github.com/hutchbox/hutch/internal/ids"
	"github.com/hutchbox/hutch/internal/template"
)

const (
	// madeLabel is a metadata key whose value differs for each sandbox that a
	// session makes. Only forks share it.
	madeLabel = "mcp.sandbox"
	// briefCall bounds a call that runs nothing.
	briefCall = 2 * time.Minute
	// grace is how long work goes on after its caller has left, to be undone or finished.
	grace = 10 * time.Second
)

// session is one conversation's sandbox.
type session struct {
	Options
	// life ends every call.
	life  context.Context
	calls chan struct{}
	// editing keeps one change of a file from undoing another.
	editing sync.Mutex

	// turn guards the rest. It is held while a sandbox is made, saved or ended.
	turn chan struct{}
	box  *machine
	// made is set once there has been a sandbox.
	made bool
	// amended is set if a person may have changed the last one's network policy.
	amended bool
}

// machine is a session's sandbox.
type machine struct {
	*client.Sandbox
	domain string
	// plain is set once it is known to have no code interpreter.
	plain atomic.Bool
	// denials holds, by entry, the count that the model has been told of.
	denials sync.Map
}

func newSession(life context.Context, o Options) *session {
	return &session{Options: o, life: life, calls: make(chan struct{}, maxCalls), turn: make(chan struct{}, 1)}
}

func (s *session) inTurn(ctx context.Context, work func() error) error {
	select {
	case s.turn <- struct{}{}:
		defer func() { <-s.turn }()
		return work()
	case <-ctx.Done():
		return ctx.Err()
	}
}

// sandbox returns the session's sandbox, which will last through work of that length.
func (s *session) sandbox(ctx context.Context, work time.Duration) (box *machine, err error) {
	err = s.inTurn(ctx, func() error {
		box, err = s.ready(ctx, work)
		return err
	})
	return box, err
}

// ready needs the turn.
func (s *session) ready(ctx context.Context, work time.Duration) (*machine, error) {
	var err error
	if s.box == nil {
		err = s.create(work)
	} else {
		err = s.renew(ctx, work)
	}
	return s.box, err
}

// create outlasts its call, so that a sandbox is never made and then forgotten.
func (s *session) create(work time.Duration) error {
	if s.made && s.barToAnother() != "" {
		return errors.New("the sandbox has ended; " + s.next())
	}
	if err := s.life.Err(); err != nil {
		return err
	}
	ctx, cancel := lingering(s.life, time.Second)
	defer cancel()
	request := s.Request
	request.Metadata = maps.Clone(request.Metadata)
	request.Metadata[madeLabel] = ids.Token(8)
	if s.Idle > 0 {
		request.Timeout = s.lease(work)
	}
	var made apiv1.Sandbox
	err := s.chooseTemplate(ctx, &request)
	if err == nil {
		made, err = client.Decode[apiv1.Sandbox](s.API.CreateSandbox(ctx, nil, request))
	}
	if err == nil && s.Prepare != nil {
		if err = s.Prepare(ctx, s.API.Sandbox(made.SandboxID, made.EnvdAccessToken)); err != nil {
			err = errors.Join(err, s.Discard(context.WithoutCancel(ctx), made.SandboxID))
		}
	}
	if err != nil {
		if s.Explain != nil {
			err = s.Explain(err)
		}
		return fmt.Errorf("no sandbox could be made: %w", err)
	}
	s.adopt(made.SandboxID, made.EnvdAccessToken, made.Domain)
	s.box.plain.Store(lacksInterpreter(request.TemplateID))
	return nil
}

func (s *session) adopt(id, token, domain string) {
	s.box, s.made = &machine{Sandbox: s.API.Sandbox(id, token), domain: domain}, true
}

func (s *session) chooseTemplate(ctx context.Context, request *apiv1.NewSandbox) error {
	if request.TemplateID != "" {
		return nil
	}
	known, err := client.Decode[[]apiv1.Template](s.API.ListTemplates(ctx))
	request.TemplateID = template.Base
	if slices.ContainsFunc(known, func(t apiv1.Template) bool { return t.Name == template.Interpreter && !t.BuiltAt.IsZero() }) {
		request.TemplateID = template.Interpreter
	}
	return err
}

// lease is a timeout, in seconds, with a margin so that not every call renews it.
func (s *session) lease(work time.Duration) *int64 {
	return new(int64(min(work+s.Idle+s.Idle/4+time.Second, s.MaxTimeout) / time.Second))
}

// renew never puts a new sandbox in the place of one that has ended: the call
// was meant for files that are gone.
func (s *session) renew(ctx context.Context, work time.Duration) error {
	inspection, err := client.Decode[apiv1.Inspection](s.API.InspectSandbox(ctx, s.box.ID))
	detail := inspection.Sandbox
	if client.Status(err) == http.StatusNotFound {
		detail.State, detail.EndReason, err = "ended", "its record has expired", nil
	}
	if err == nil {
		s.amended = !keepsPolicy(detail, s.Request) || s.amended && detail.State == "ended"
	}
	switch {
	case err != nil:
		return err
	case detail.State == "ended":
		if err := s.discard(ctx); err != nil {
			return err
		}
		return fmt.Errorf("nothing was done: the sandbox has ended (%s), and its files and snapshots are gone; %s", detail.EndReason, s.next())
	case detail.State == "paused" && !detail.Drained:
		return fmt.Errorf("nothing was done: a person has paused the sandbox; they can run `hutch resume %s`", s.box.ID)
	case s.Idle > 0 && time.Until(detail.EndAt) < work+s.Idle:
		return client.Done(s.API.SetSandboxTimeout(ctx, s.box.ID, apiv1.TimeoutOptions{Timeout: s.lease(work)}))
	}
	return nil
}

// discard needs the turn.
func (s *session) discard(ctx context.Context) error {
	if s.box == nil {
		return nil
	}
	if err := s.Discard(context.WithoutCancel(ctx), s.box.ID); err != nil {
		return err
	}
	s.box = nil
	return nil
}

func (s *session) endSandbox(ctx context.Context, _ struct{}) (answer *reply, err error) {
	err = s.inTurn(ctx, func() error {
		if s.box == nil {
			answer = says("There is no sandbox to end.")
			return nil
		}
		// What a person has paused is theirs to look at.
		if err := s.renew(ctx, 0); err != nil && s.box != nil {
			return err
		}
		answer = says("The sandbox has ended; %s.", s.next())
		return s.discard(ctx)
	})
	return answer, err
}

// lingering returns a context that ends d after ctx does.
func lingering(ctx context.Context, d time.Duration) (context.Context, context.CancelFunc) {
	later, cancel := context.WithCancel(context.WithoutCancel(ctx))
	stop := context.AfterFunc(ctx, func() {
		select {
		case <-time.After(d):
			cancel()
		case <-later.Done():
		}
	})
	return later, func() {
		stop()
		cancel()
	}
}
