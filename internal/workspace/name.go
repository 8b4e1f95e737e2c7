package workspace

import (
	"encoding/json"
	"path"
	"strconv"
	"strings"
)

// Path is a clean slash-separated path from the workspace's root. It may hold
// any bytes, which JSON would spoil, so it is stored in Go's quoted form.
type Path string

// MarshalText implements encoding.TextMarshaler.
func (p Path) MarshalText() ([]byte, error) {
	quoted := strconv.Quote(string(p))
	return []byte(quoted[1 : len(quoted)-1]), nil
}

// UnmarshalText implements encoding.TextUnmarshaler.
func (p *Path) UnmarshalText(text []byte) error {
	plain, err := strconv.Unquote(`"` + string(text) + `"`)
	*p = Path(plain)
	return err
}

// byPath is a map that can be stored. encoding/json reads a key of a string type
// with UnmarshalText, but would write it raw.
type byPath[V any] map[Path]V

func (m byPath[V]) MarshalJSON() ([]byte, error) {
	quoted := make(map[string]V, len(m))
	for p, v := range m {
		key, _ := p.MarshalText()
		quoted[string(key)] = v
	}
	return json.Marshal(quoted)
}

const top Path = "."

func (p Path) join(name string) Path { return Path(path.Join(string(p), name)) }

func (p Path) dir() Path { return Path(path.Dir(string(p))) }

func (p Path) base() string { return path.Base(string(p)) }

// Within reports whether p is dir or lies in it.
func (p Path) Within(dir Path) bool {
	return dir == top || p == dir || strings.HasPrefix(string(p), string(dir)+"/")
}

// from returns p relative to dir, which holds it.
func (p Path) from(dir Path) string {
	if dir == top {
		return string(p)
	}
	return strings.TrimPrefix(string(p), string(dir)+"/")
}

// upwards yields p and each directory above it, but not the top.
func (p Path) upwards(yield func(Path) bool) {
	for ; p != top && yield(p); p = p.dir() {
	}
}

// matchesAny reports whether name matches one of the shell patterns.
func matchesAny(patterns []string, name string) bool {
	for _, pattern := range patterns {
		if ok, _ := path.Match(pattern, name); ok {
			return true
		}
	}
	return false
}
