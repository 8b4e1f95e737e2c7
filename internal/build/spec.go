package build

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/hutchbox/hutch/internal/fault"
	"github.com/hutchbox/hutch/internal/lazyregexp"
	"github.com/hutchbox/hutch/internal/oci"
)

const (
	maxSteps  = 500
	maxStages = 64
	maxTags   = 100
	// maxEnv bounds a template's variables, which expansion could double at each step.
	maxEnv = 128 << 10
)

// Spec is what to build.
type Spec struct {
	// The last stage becomes the template.
	Stages []Stage
	// Dockerfile gives the steps Docker's meaning in place of E2B's. Their
	// arguments are then quoted as in a Dockerfile whose escape character is Escape.
	Dockerfile bool
	Escape     rune
	// StartCommand is running in the template's snapshot, taken once ReadyCommand succeeds.
	StartCommand, ReadyCommand string
	// Force leaves the cache aside.
	Force bool
}

// Stage is a base, which is one of Image, Template and Parent, and steps on it.
type Stage struct {
	Image, Template string
	// Parent counts an earlier stage from 1.
	Parent int
	// Login is for Image's registry.
	Login oci.Login
	Steps []Step
}

// Step is one instruction.
type Step struct {
	Type string
	Args []string
	// A COPY takes its files from the upload FilesHash, or from the earlier
	// stage FromStage, counted from 1.
	FilesHash string
	FromStage int
	// Force leaves the cache aside from this step on.
	Force bool
	// Text is how the user wrote it, if that is known.
	Text string
}

// The types of step. The last two are for Dockerfiles.
const (
	stepRun     = "RUN"
	stepCopy    = "COPY"
	stepEnv     = "ENV"
	stepWorkdir = "WORKDIR"
	stepUser    = "USER"
	stepExec    = "EXEC"
	stepArg     = "ARG"
)

// arg returns "" for an argument that was left out.
func (s Step) arg(i int) string {
	if i < len(s.Args) {
		return s.Args[i]
	}
	return ""
}

func (s Step) String() string {
	text := cmp.Or(s.Text, s.Type+" "+strings.Join(s.Args, " "))
	return fmt.Sprintf("%.500s", strings.Join(strings.Fields(text), " "))
}

var (
	namePattern = lazyregexp.New(`^[a-z0-9_-]{1,128}$`)
	tagPattern  = lazyregexp.New(`^[a-z0-9_.-]{1,128}$`)
	hashPattern = lazyregexp.New(`^[0-9a-f]{64}$`)
)

func invalid(format string, args ...any) error { return fault.New(fault.Invalid, format, args...) }

// cleanTags returns tags in lower case, each once.
func cleanTags(tags []string) ([]string, error) {
	if len(tags) > maxTags {
		return nil, invalid("a request may name at most %d tags", maxTags)
	}
	var clean []string
	for _, tag := range tags {
		if tag = strings.ToLower(strings.TrimSpace(tag)); !tagPattern.MatchString(tag) {
			return nil, invalid("the tag %.128q is not valid: a tag is up to 128 letters, digits, '.', '-' and '_'", tag)
		}
		if !slices.Contains(clean, tag) {
			clean = append(clean, tag)
		}
	}
	return clean, nil
}

func (spec *Spec) check() error {
	if len(spec.Stages) == 0 || len(spec.Stages) > maxStages {
		return invalid("a build has from 1 to %d stages", maxStages)
	}
	if spec.steps() > maxSteps {
		return invalid("a build has at most %d steps; join some commands with &&", maxSteps)
	}
	number := 0
	for i, stage := range spec.Stages {
		if bases := min(len(stage.Image), 1) + min(len(stage.Template), 1) + min(stage.Parent, 1); bases != 1 || stage.Parent < 0 || stage.Parent > i {
			return invalid("give exactly one of fromImage and fromTemplate, or an earlier stage")
		}
		if _, host, _ := strings.Cut(stage.Image, "@"); strings.Contains(host, "/") {
			return invalid("an image's name cannot hold credentials; give them in fromImageRegistry, or in Docker's configuration")
		}
		if err := stage.Login.Check(); err != nil {
			return err
		}
		for _, step := range stage.Steps {
			number++
			if err := step.check(spec.Dockerfile, i); err != nil {
				return invalid("step %d: %w", number, err)
			}
		}
	}
	return nil
}

func (spec *Spec) steps() (n int) {
	for _, stage := range spec.Stages {
		n += len(stage.Steps)
	}
	return n
}

func (s Step) check(dockerfile bool, earlierStages int) error {
	var ok bool
	var form string
	switch n := len(s.Args); {
	case s.Type == stepRun:
		ok, form = n == 1 || n == 2, "a command, and optionally a user"
	case s.Type == stepCopy:
		ok, form = n >= 2 && n <= 4, "a source, a destination, and optionally an owner and a mode"
	case s.Type == stepEnv, s.Type == stepArg && dockerfile:
		ok, form = n%2 == 0, "pairs of a name and a value"
	case s.Type == stepWorkdir, s.Type == stepUser:
		ok, form = n == 1, "one argument"
	case s.Type == stepExec && dockerfile:
		ok, form = true, "a program"
	default:
		return invalid("the type %.32q is not supported; use RUN, COPY, ENV, WORKDIR or USER", s.Type)
	}
	switch {
	case !ok || s.arg(0) == "":
		return invalid("%s takes %s", s.Type, form)
	case strings.Contains(strings.Join(s.Args, ""), "\x00"):
		return invalid("an argument holds a NUL byte")
	case s.FromStage < 0 || s.FromStage > earlierStages:
		return invalid("COPY takes files only from an earlier stage")
	case s.Type == stepCopy && s.FromStage == 0 && !hashPattern.MatchString(s.FilesHash):
		return invalid("COPY needs a filesHash of 64 hexadecimal digits")
	}
	return nil
}
