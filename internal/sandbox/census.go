package sandbox

// Census is what a Manager holds at one moment.
type Census struct {
	// Sandboxes counts the running and the paused, with a zero for each tier on
	// offer that has none. Pooled counts the machines that are ready, by tier.
	Sandboxes map[Class]int
	Pooled    map[string]int
	// Starting counts the machines that callers are waiting for.
	Starting int64
	// PromisedMemory is the sum of all machines' memory limits.
	PromisedMemory int64
}

// Class groups sandboxes in a Census.
type Class struct {
	State State
	Tier  string
}

// Census counts from memory, and waits for no sandbox.
func (m *Manager) Census() Census {
	c := Census{Sandboxes: map[Class]int{}, Pooled: map[string]int{}, Starting: m.admission.demand.Load()}
	for _, rt := range m.opts.Runtimes {
		c.Sandboxes[Class{Running, rt.Tier()}], c.Sandboxes[Class{Paused, rt.Tier()}], c.Pooled[rt.Tier()] = 0, 0, 0
	}
	for _, e := range m.all() {
		if s := e.record.Load(); s.State != Ended {
			c.Sandboxes[Class{s.State, s.Tier}]++
		}
	}
	m.pool.mu.Lock()
	for _, s := range m.pool.shelves {
		c.Pooled[s.recipe.runtime.Tier()] += len(s.ready)
	}
	m.pool.mu.Unlock()
	m.admission.mu.Lock()
	defer m.admission.mu.Unlock()
	c.PromisedMemory = m.admission.promised
	return c
}
