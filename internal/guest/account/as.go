package account

// As is Caller for an account that is already known. It makes no system call.
func (d *Defaults) As(user User) Caller {
	d.mu.Lock()
	defer d.mu.Unlock()
	return Caller{User: user, template: d.template, sandbox: d.sandbox}
}
