package build

// Running reports whether project has a build that may yet record a template.
func (s *Service) Running(project string) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, j := range s.jobs {
		if state, _ := j.stateSince(); j.project == project && state == Building {
			return true
		}
	}
	return false
}
