package harness

import "path/filepath"

// Cached returns a path within the test cache, by a name that every user can reach.
func Cached(names ...string) string { return filepath.Join(append([]string{cacheMount}, names...)...) }
