package dockerfile

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/tailscale/hujson"

	"github.com/hutchbox/hutch/internal/apiv1"
)

type devcontainer struct {
	Image string
	Build struct {
		Dockerfile, Context, Target string
		Args                        map[string]string
		Options                     []string
	}
	// DockerFile and Context are the older places for those.
	DockerFile, Context       string
	ContainerEnv, RemoteEnv   map[string]*string
	ContainerUser, RemoteUser string
	Features                  map[string]any
	DockerComposeFile         any
}

// notApplied are the properties that would change a container, and that a template leaves out.
var notApplied = []string{
	"initializeCommand", "onCreateCommand", "updateContentCommand", "postCreateCommand", "postStartCommand", "postAttachCommand",
	"mounts", "workspaceMount", "workspaceFolder", "runArgs", "privileged", "capAdd", "securityOpt",
}

// maxNesting bounds the parser's recursion, since no more brackets than this can be open.
const maxNesting = 10000

func readDevcontainer(o Options, text []byte) (*Plan, error) {
	var (
		config devcontainer
		given  map[string]json.RawMessage
	)
	if strings.Count(string(text), "{")+strings.Count(string(text), "[") > maxNesting {
		return nil, fmt.Errorf("%s has more than %d lists and objects", o.File, maxNesting)
	}
	text, err := hujson.Standardize(append(text, '\n'))
	if err == nil {
		err = cmp.Or(json.Unmarshal(text, &config), json.Unmarshal(text, &given))
	}
	if wrong, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		return nil, fmt.Errorf("%s: %s cannot be a JSON %s", o.File, cmp.Or(wrong.Field, "the file"), wrong.Value)
	}
	if err != nil {
		return nil, fmt.Errorf("%s is not valid JSON: %.200s", o.File, strings.TrimPrefix(err.Error(), "hujson: "))
	}
	d := &devReader{Options: o}
	plan, err := d.plan(config)
	if err != nil {
		return nil, err
	}
	for _, name := range notApplied {
		if given[name] != nil {
			d.notes = append(d.notes, name+" in devcontainer.json is not applied")
		}
	}
	plan.Notes = append(plan.Notes, d.notes...)
	return plan, nil
}

type devReader struct {
	Options
	notes []string
}

func (d *devReader) plan(config devcontainer) (plan *Plan, err error) {
	switch dockerfile := cmp.Or(config.Build.Dockerfile, config.DockerFile); {
	case config.DockerComposeFile != nil:
		return nil, fmt.Errorf("%s: dockerComposeFile is not supported; name an image or a Dockerfile", d.File)
	case len(config.Features) > 0:
		return nil, fmt.Errorf("%s: features are not supported; install them in a Dockerfile", d.File)
	case len(config.Build.Options) > 0:
		return nil, fmt.Errorf("%s: build.options is not supported; remove it", d.File)
	case dockerfile != "":
		if plan, err = d.build(config, dockerfile); err != nil {
			return nil, err
		}
	case config.Image != "":
		plan = &Plan{Build: apiv1.DockerfileBuild{Stages: []apiv1.BuildStage{{From: d.substitute(config.Image, plain)}}}}
	default:
		return nil, fmt.Errorf("%s names neither an image nor a build.dockerfile", d.File)
	}
	last := &plan.Build.Stages[len(plan.Build.Stages)-1]
	for _, env := range []map[string]*string{config.ContainerEnv, config.RemoteEnv} {
		for _, name := range slices.Sorted(maps.Keys(env)) {
			if value := env[name]; value != nil {
				last.Steps = append(last.Steps, apiv1.BuildStep{Type: "ENV", Args: []string{quote(name), d.substitute(*value, quote)}, Text: "ENV " + name + "=" + *value})
			}
		}
	}
	if user := cmp.Or(config.RemoteUser, config.ContainerUser); user != "" {
		last.Steps = append(last.Steps, apiv1.BuildStep{Type: "USER", Args: []string{d.substitute(user, quote)}, Text: "USER " + user})
	}
	return plan, nil
}

func (d *devReader) build(config devcontainer, dockerfile string) (*Plan, error) {
	o := Options{Args: map[string]string{}, Target: cmp.Or(d.Target, config.Build.Target)}
	for name, value := range config.Build.Args {
		if _, given := d.Args[name]; !given {
			o.Args[name] = d.substitute(value, plain)
		}
	}
	maps.Copy(o.Args, d.Args)
	var fileErr, pathErr error
	o.File, fileErr = d.within(dockerfile)
	o.Path, pathErr = d.within(cmp.Or(config.Build.Context, config.Context, "."))
	if err := cmp.Or(fileErr, pathErr); err != nil {
		return nil, fmt.Errorf("%s: %w", d.File, err)
	}
	text, err := readText(o.File)
	if err != nil {
		return nil, err
	}
	return compile(o, text)
}

// workspace is the project that the file belongs to.
func (d *devReader) workspace() string {
	dir, _ := filepath.Abs(d.Path)
	for _, folder := range []string{dir, filepath.Dir(dir)} {
		if filepath.Base(folder) == ".devcontainer" {
			return filepath.Dir(folder)
		}
	}
	return dir
}

// within resolves a path from the file. The file may be a stranger's, so it
// cannot have anything outside the project sent to a build.
func (d *devReader) within(name string) (string, error) {
	path := d.substitute(name, plain)
	if !filepath.IsAbs(path) {
		dir, _ := filepath.Abs(filepath.Dir(d.File))
		path = filepath.Join(dir, path)
	}
	path, pathErr := filepath.EvalSymlinks(path)
	top, topErr := filepath.EvalSymlinks(d.workspace())
	if err := cmp.Or(pathErr, topErr); err != nil {
		return "", fmt.Errorf("cannot use %s: %w", name, cause(err))
	}
	if rest, err := filepath.Rel(top, path); err != nil || !filepath.IsLocal(rest) {
		return "", fmt.Errorf("%s is outside %s; to allow that, build from a folder that holds both, with --file", name, top)
	}
	return path, nil
}

var devVariable = regexp.MustCompile(`\$\{(localEnv|env|containerEnv|localWorkspaceFolder|localWorkspaceFolderBasename)(?::(\w+))?(?::([^}]*))?\}`)

func plain(text string) string { return text }

// substitute replaces the file's variables, and passes the rest through literal.
// It never reads this machine's environment, which may hold credentials.
func (d *devReader) substitute(text string, literal func(string) string) string {
	var out strings.Builder
	for {
		at := devVariable.FindStringIndex(text)
		if at == nil {
			return out.String() + literal(text)
		}
		out.WriteString(literal(text[:at[0]]))
		switch parts := devVariable.FindStringSubmatch(text[at[0]:at[1]]); parts[1] {
		case "containerEnv":
			out.WriteString("${" + parts[2] + ":-" + literal(parts[3]) + "}")
		case "localWorkspaceFolder":
			out.WriteString(literal(d.workspace()))
		case "localWorkspaceFolderBasename":
			out.WriteString(literal(filepath.Base(d.workspace())))
		default:
			value, given := d.Args[parts[2]]
			if !given {
				value = parts[3]
				d.notes = append(d.notes, fmt.Sprintf("%s is not read from this machine; pass --build-arg %s to give it", parts[0], parts[2]))
			}
			out.WriteString(literal(value))
		}
		text = text[at[1]:]
	}
}
