package build

import (
	"cmp"
	"maps"
	"regexp"
	"runtime"
	"slices"
	"strings"

	"github.com/moby/buildkit/frontend/dockerfile/shell"

	"github.com/hutchbox/hutch/internal/skeleton"
)

// variables returns what a step's command is given.
func (st *stage) variables() map[string]string {
	all := maps.Clone(st.args)
	maps.Copy(all, st.env)
	return all
}

func assign(to map[string]string, pairs []string) error {
	for pair := range slices.Chunk(pairs, 2) {
		if pair[0] == "" || strings.Contains(pair[0], "=") {
			return invalid("%.64q is not the name of a variable", pair[0])
		}
		to[pair[0]] = pair[1]
	}
	total := 0
	for name, value := range to {
		total += len(name) + len(value)
	}
	if total > maxEnv {
		return errLongVariables
	}
	return nil
}

var errLongVariables = invalid("the variables come to more than %d bytes; put large values in files", maxEnv)

// scope is the variables that a step's arguments can refer to. It gives out a
// bounded amount of text.
type scope struct {
	values map[string]string
	given  int
}

func (s *scope) Get(name string) (string, bool) {
	value, ok := s.values[name]
	if s.given += len(value); s.given > maxEnv {
		return "", ok
	}
	return value, ok
}

func (s *scope) Keys() []string { return slices.Collect(maps.Keys(s.values)) }

// expand returns a step's arguments with their variables replaced. Commands are
// left to their shell.
func (b *builder) expand(st *stage, step Step) (args []string, err error) {
	if step.Type == stepRun || step.Type == stepExec || !b.spec.Dockerfile && step.Type != stepEnv {
		return step.Args, nil
	}
	known := &scope{values: map[string]string{"PATH": skeleton.Path}}
	if !b.spec.Dockerfile {
		name, _, _ := strings.Cut(st.user, ":")
		known.values["USER"], known.values["HOME"] = name, "/home/"+name
		if name == "root" {
			known.values["HOME"] = "/root"
		}
	} else if step.Type == stepArg {
		for _, side := range []string{"BUILD", "TARGET"} {
			known.values[side+"OS"], known.values[side+"ARCH"], known.values[side+"PLATFORM"] = "linux", runtime.GOARCH, "linux/"+runtime.GOARCH
		}
	}
	maps.Copy(known.values, st.variables())
	args = slices.Clone(step.Args)
	for i, arg := range args {
		if !b.spec.Dockerfile {
			args[i] = known.substitute(arg)
		} else if err := checkWord(arg); err != nil {
			return nil, err
		} else if args[i], _, err = shell.NewLex(cmp.Or(b.spec.Escape, '\\')).ProcessWord(arg, known); err != nil {
			return nil, invalid("%.300s", err)
		}
	}
	if known.given > maxEnv {
		return nil, errLongVariables
	}
	if args[0] == "" {
		return nil, invalid("its argument is empty once its variables are replaced")
	}
	return args, nil
}

// replaceAll matches ${name//old/new}, whose result can be the product of its parts.
var replaceAll = regexp.MustCompile(`\$\{[^{}/:]*//`)

// checkWord bounds the work of Docker's expansion, which is recursive.
func checkWord(word string) error {
	const most = 100
	if strings.Count(word, "${") > most || len(word) > maxEnv {
		return invalid("an argument may be at most %d bytes long, with at most %d ${...} in it", maxEnv, most)
	}
	if n := len(replaceAll.FindAllString(word, -1)); n > 1 || n == 1 && (len(word) > 256 || strings.Count(word, "$") > 1) {
		return invalid("${name//old/new} is supported only in a short argument with no other variable; assign it to an ARG first")
	}
	return nil
}

var reference = regexp.MustCompile(`\\\$|\$([A-Za-z_]\w*)|\$\{([A-Za-z_]\w*)(?::-([^}]*))?\}`)

// substitute replaces $NAME, ${NAME} and ${NAME:-default}, and runs nothing.
func (s *scope) substitute(text string) string {
	return reference.ReplaceAllStringFunc(text, func(match string) string {
		if match == `\$` {
			return "$"
		}
		parts := reference.FindStringSubmatch(match)
		value, _ := s.Get(parts[1] + parts[2])
		return cmp.Or(value, parts[3])
	})
}
