package dockerfile

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"maps"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/moby/buildkit/frontend/dockerfile/instructions"
	"github.com/moby/buildkit/frontend/dockerfile/linter"
	"github.com/moby/buildkit/frontend/dockerfile/parser"
	"github.com/moby/buildkit/frontend/dockerfile/shell"

	"github.com/hutchbox/hutch/internal/apiv1"
)

// Plan is a build that is ready to be sent.
type Plan struct {
	// Build holds the stages that the target needs. Arguments keep their
	// variables, since only the server knows those of a base image.
	Build apiv1.DockerfileBuild
	// Uploads are the files of COPY steps, by hash.
	Uploads map[string]*Upload
	// Notes tell of what has no effect on a template.
	Notes []string
}

type compiler struct {
	Options
	plan    *Plan
	context *buildContext
	escape  rune
	parsed  []instructions.Stage
	// globals are the ARGs before the first FROM, and declared the names of all.
	globals  variables
	declared map[string]bool
	// done holds the stages compiled so far, by their place in the file.
	done map[int]*stage
}

type stage struct {
	apiv1.BuildStage
	// number is its place in the plan, from 1.
	number int
	shell  []string
	// env and args are as far as the Dockerfile alone tells.
	env, args variables
}

type variables map[string]string

func (v variables) Get(name string) (string, bool) { value, ok := v[name]; return value, ok }

func (v variables) Keys() []string { return slices.Collect(maps.Keys(v)) }

func (st *stage) variables() variables {
	all := maps.Clone(st.args)
	maps.Copy(all, st.env)
	return all
}

func platformVariables() variables {
	v := variables{}
	for _, side := range []string{"BUILD", "TARGET"} {
		v[side+"OS"], v[side+"ARCH"], v[side+"PLATFORM"] = "linux", runtime.GOARCH, "linux/"+runtime.GOARCH
	}
	return v
}

// placed is an error that already names its line.
type placed struct{ error }

func (c *compiler) at(location []parser.Range, err error) error {
	if _, ok := errors.AsType[placed](err); ok || err == nil {
		return err
	}
	return placed{fmt.Errorf("%s:%d: %w", c.File, location[0].Start.Line, err)}
}

func (c *compiler) note(format string, args ...any) {
	if text := fmt.Sprintf(format, args...); !slices.Contains(c.plan.Notes, text) {
		c.plan.Notes = append(c.plan.Notes, text)
	}
}

func compile(o Options, text []byte) (*Plan, error) {
	c := &compiler{Options: o, plan: &Plan{Uploads: map[string]*Upload{}}, globals: platformVariables(), declared: map[string]bool{}, done: map[int]*stage{}}
	tree, err := parser.Parse(bytes.NewReader(text))
	if err != nil {
		return nil, fmt.Errorf("%s: %.300w", o.File, err)
	}
	var globals []instructions.ArgCommand
	if c.parsed, globals, err = instructions.Parse(tree.AST, linter.New(&linter.Config{})); err != nil {
		return nil, fmt.Errorf("%s: %.300w", o.File, err)
	}
	c.escape, c.plan.Build.BacktickEscapes = tree.EscapeToken, tree.EscapeToken == '`'
	if c.context, err = openContext(o.Path, o.File); err != nil {
		return nil, err
	}
	for _, command := range globals {
		for _, arg := range command.Args {
			c.declared[arg.Key] = true
			if value, given := o.Args[arg.Key]; given {
				c.globals[arg.Key] = value
			} else if arg.Value != nil {
				if c.globals[arg.Key], err = c.expand(*arg.Value, c.globals); err != nil {
					return nil, c.at(command.Location(), err)
				}
			}
		}
	}
	target := len(c.parsed) - 1
	if target < 0 {
		return nil, fmt.Errorf("%s has no FROM", o.File)
	}
	if o.Target != "" {
		if target = c.stageNamed(o.Target, len(c.parsed)); target < 0 {
			return nil, fmt.Errorf("%s has no stage called %q", o.File, o.Target)
		}
	}
	if _, err := c.stage(target); err != nil {
		return nil, err
	}
	for _, name := range slices.Sorted(maps.Keys(o.Args)) {
		if !c.declared[name] {
			c.note("the build argument %s is not used: no ARG declares it", name)
		}
	}
	return c.plan, nil
}

func (c *compiler) expand(word string, known variables) (string, error) {
	text, _, err := shell.NewLex(c.escape).ProcessWord(word, known)
	if len(text) > maxFile {
		return "", errors.New("a value is over 1 MiB long once its variables are replaced")
	}
	return text, err
}

// quote makes a word that stands for text.
func quote(text string) string { return "'" + strings.ReplaceAll(text, "'", `'"'"'`) + "'" }

// stageNamed looks among the first few stages, and returns -1 if it is not there.
func (c *compiler) stageNamed(name string, among int) int {
	return slices.IndexFunc(c.parsed[:among], func(s instructions.Stage) bool { return s.Name != "" && strings.EqualFold(s.Name, name) })
}

// stage adds one of the file's stages to the plan, after those that it needs.
func (c *compiler) stage(index int) (*stage, error) {
	if st := c.done[index]; st != nil {
		return st, nil
	}
	st, err := c.from(index)
	if err != nil {
		return nil, c.at(c.parsed[index].Location, err)
	}
	for _, command := range c.parsed[index].Commands {
		if err := c.command(index, st, command); err != nil {
			return nil, c.at(command.Location(), err)
		}
	}
	c.done[index], st.number = st, c.emit(st.BuildStage)
	return st, nil
}

func (c *compiler) emit(st apiv1.BuildStage) int {
	c.plan.Build.Stages = append(c.plan.Build.Stages, st)
	return len(c.plan.Build.Stages)
}

func (c *compiler) from(index int) (*stage, error) {
	name, nameErr := c.expand(c.parsed[index].BaseName, c.globals)
	platform, platformErr := c.expand(c.parsed[index].Platform, c.globals)
	switch own := c.globals["TARGETPLATFORM"]; {
	case nameErr != nil || platformErr != nil:
		return nil, cmp.Or(nameErr, platformErr)
	case name == "":
		return nil, fmt.Errorf("FROM %s names nothing; give its variable a value with --build-arg", c.parsed[index].BaseName)
	case platform != "" && platform != own && !strings.HasPrefix(platform, own+"/"):
		c.note("FROM --platform=%s has no effect: a template is built for the server's own platform", platform)
	}
	st := &stage{shell: []string{"/bin/sh", "-c"}, env: variables{}, args: variables{}}
	earlier := c.stageNamed(name, index)
	if earlier < 0 {
		st.From = name
		return st, nil
	}
	parent, err := c.stage(earlier)
	if err != nil {
		return nil, err
	}
	st.FromStage, st.shell, st.env, st.args = parent.number, parent.shell, maps.Clone(parent.env), maps.Clone(parent.args)
	return st, nil
}

func (c *compiler) command(index int, st *stage, command instructions.Command) (err error) {
	text := fmt.Sprintf("%.500s", command)
	if !utf8.ValidString(fmt.Sprint(command)) {
		return errors.New("the line is not UTF-8; save the file in that encoding")
	}
	add := func(kind string, args ...string) {
		st.Steps = append(st.Steps, apiv1.BuildStep{Type: kind, Args: args, Text: text})
	}
	switch command := command.(type) {
	case *instructions.RunCommand:
		args, err := c.run(st, command)
		add("EXEC", args...)
		return err
	case *instructions.EnvCommand:
		var args []string
		before := st.variables()
		for _, pair := range command.Env {
			if st.env[pair.Key], err = c.expand(pair.Value, before); err != nil {
				return err
			}
			args = append(args, pair.Key, pair.Value)
		}
		add("ENV", args...)
	case *instructions.ArgCommand:
		for _, arg := range command.Args {
			if word, set := c.argument(arg); set {
				known := platformVariables()
				maps.Copy(known, st.variables())
				if st.args[arg.Key], err = c.expand(word, known); err != nil {
					return err
				}
				add("ARG", arg.Key, word)
			}
		}
	case *instructions.WorkdirCommand:
		add("WORKDIR", command.Path)
	case *instructions.UserCommand:
		add("USER", command.User)
	case *instructions.ShellCommand:
		st.shell = command.Shell
	case *instructions.CopyCommand:
		step := apiv1.BuildStep{Type: "COPY", Args: []string{".", command.DestPath, command.Chown, command.Chmod}, Text: text}
		if command.From != "" {
			return c.copyFrom(index, st, step, command)
		}
		return c.copy(st, step, command.SourcesAndDest, false)
	case *instructions.AddCommand:
		return c.copy(st, apiv1.BuildStep{Type: "COPY", Args: []string{".", command.DestPath, command.Chown, command.Chmod}, Text: text}, command.SourcesAndDest, true)
	case *instructions.CmdCommand, *instructions.EntrypointCommand:
		c.note("%s is not run; pass --start to have a process running in every sandbox", strings.ToUpper(command.Name()))
	case *instructions.HealthCheckCommand, *instructions.VolumeCommand, *instructions.StopSignalCommand:
		c.note("%s has no effect on a template", strings.ToUpper(command.Name()))
	case *instructions.LabelCommand, *instructions.MaintainerCommand, *instructions.ExposeCommand:
		// They only describe an image.
	default:
		return fmt.Errorf("the instruction %s is not supported; remove it", strings.ToUpper(command.Name()))
	}
	return nil
}

// argument returns the word for an ARG's value, if it has one.
func (c *compiler) argument(arg instructions.KeyValuePairOptional) (word string, set bool) {
	c.declared[arg.Key] = true
	if value, given := c.Args[arg.Key]; given {
		return quote(value), true
	}
	if arg.Value != nil {
		return *arg.Value, true
	}
	if _, isPlatform := platformVariables()[arg.Key]; isPlatform {
		return "$" + arg.Key, true
	}
	value, set := c.globals[arg.Key]
	return quote(value), set
}

// runScript runs its argument as a program, from outside the image.
const runScript = `script=/dev/shm/heredoc.$$; printf %s "$1" >$script && chmod +x $script && exec $script`

// run returns the program and arguments of a RUN.
func (c *compiler) run(st *stage, command *instructions.RunCommand) ([]string, error) {
	if err := command.Expand(func(word string) (string, error) { return c.expand(word, st.variables()) }); err != nil {
		return nil, err
	}
	for _, mount := range instructions.GetMounts(command) {
		if mount.Type != instructions.MountTypeCache || mount.From != "" {
			return nil, fmt.Errorf("RUN --mount=type=%s is not supported; use COPY", mount.Type)
		}
		c.note("RUN --mount=type=cache has no effect: what is written there stays in the template")
	}
	for _, flag := range command.FlagsUsed {
		if flag != "mount" && (flag != "network" || instructions.GetNetwork(command) != instructions.NetworkDefault) {
			return nil, fmt.Errorf("RUN --%s is not supported; remove it", flag)
		}
	}
	if !command.PrependShell {
		return command.CmdLine, nil
	}
	script := strings.Join(command.CmdLine, " ")
	if len(command.Files) == 1 && parser.MustParseHeredoc(script) != nil {
		if script = command.Files[0].Data; command.Files[0].Chomp {
			script = parser.ChompHeredocContent(script)
		}
		if strings.HasPrefix(script, "#!") {
			return []string{"/bin/sh", "-c", runScript, "sh", script}, nil
		}
	} else {
		for _, file := range command.Files {
			script += "\n" + file.Data + file.Name
		}
	}
	return append(slices.Clone(st.shell), script), nil
}

// copyFrom adds a step for each source in an earlier stage, or in an image.
func (c *compiler) copyFrom(index int, st *stage, step apiv1.BuildStep, command *instructions.CopyCommand) error {
	name, err := c.expand(command.From, c.globals)
	if err != nil {
		return err
	}
	from := c.stageNamed(name, len(c.parsed))
	if number, err := strconv.Atoi(name); err == nil && number >= 0 {
		from = number
	}
	switch {
	case len(command.SourceContents) > 0:
		return errors.New("COPY --from cannot take a here-document")
	case from >= index:
		return fmt.Errorf("COPY --from=%s must name an earlier stage", name)
	case from < 0:
		step.FromStage = c.emit(apiv1.BuildStage{From: name})
	default:
		source, err := c.stage(from)
		if err != nil {
			return err
		}
		step.FromStage = source.number
	}
	if len(command.SourcePaths) > 1 {
		step.Args[1] += "/"
	}
	for _, source := range command.SourcePaths {
		step.Args = append([]string{source}, step.Args[1:]...)
		st.Steps = append(st.Steps, step)
	}
	return nil
}

// copy adds a step whose files come from the context or the Dockerfile itself.
func (c *compiler) copy(st *stage, step apiv1.BuildStep, what instructions.SourcesAndDest, isAdd bool) error {
	expand := func(text string, raw bool) (string, error) {
		lex := shell.NewLex(c.escape)
		lex.SkipProcessQuotes = raw
		text, unknown, err := lex.ProcessWord(text, st.variables())
		for _, name := range slices.Sorted(maps.Keys(unknown)) {
			c.note("$%s is empty in %.60q: only the Dockerfile's own ARG and ENV apply to what is copied", name, step.Text)
		}
		return text, err
	}
	upload := &Upload{context: c.context, unpack: isAdd}
	for _, word := range what.SourcePaths {
		source, err := expand(word, false)
		if err != nil {
			return err
		}
		if isAdd && (strings.Contains(source, "://") || strings.HasPrefix(source, "git@")) {
			return errors.New("ADD from a URL is not supported; fetch it with RUN")
		}
		matches, err := c.context.find(source)
		if err != nil {
			return err
		}
		upload.paths = append(upload.paths, matches...)
	}
	for _, file := range what.SourceContents {
		if file.Expand {
			var err error
			if file.Data, err = expand(file.Data, true); err != nil {
				return err
			}
		}
		upload.inline = append(upload.inline, file)
	}
	if len(upload.paths)+len(upload.inline) == 0 {
		return nil // only patterns, which may match nothing
	}
	if err := upload.measure(); err != nil {
		return err
	}
	step.FilesHash, c.plan.Uploads[upload.hash] = upload.hash, upload
	st.Steps = append(st.Steps, step)
	return nil
}
