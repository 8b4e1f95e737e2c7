package api

import (
	"sync"

	"github.com/hutchbox/hutch/internal/fault"
)

// projectGates keep a project from being deleted while a request may be giving
// it something to own, which would be left with no key to reach it.
type projectGates struct{ byProject sync.Map }

func (g *projectGates) of(project string) *sync.RWMutex {
	gate, ok := g.byProject.Load(project)
	if !ok {
		gate, _ = g.byProject.LoadOrStore(project, new(sync.RWMutex))
	}
	return gate.(*sync.RWMutex)
}

// holdingProject runs handle while the caller's project exists and cannot be deleted.
func (g *projectGates) holdingProject(handle handler) handler {
	return func(c *call) (reply, error) {
		gate := g.of(c.key.Project)
		gate.RLock()
		defer gate.RUnlock()
		select {
		case <-c.revoked:
			return reply{}, errBadKey
		default:
			return handle(c)
		}
	}
}

// exclude holds back the project's requests until release is called. It fails
// rather than wait for those that have begun, which may be slow.
func (g *projectGates) exclude(project string) (release func(), err error) {
	gate := g.of(project)
	if !gate.TryLock() {
		return nil, fault.New(fault.Conflict, "project %q has a request in progress; revoke its keys or let it finish, and try again", project)
	}
	return gate.Unlock, nil
}
