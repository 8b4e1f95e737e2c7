package cli

import (
	"fmt"
	"maps"
	"path/filepath"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/hutchbox/hutch/internal/apiv1"
	"github.com/hutchbox/hutch/internal/client"
	"github.com/hutchbox/hutch/internal/size"
)

// defaultLifetime suits a person at a terminal better than the API's five minutes.
const defaultLifetime = duration(time.Hour)

// machineFlags are the flags that `create` and `run` share.
type machineFlags struct {
	isolation    string
	cpus         int
	memory, disk size.Bytes
	env          variables
}

func (m *machineFlags) add(cmd *cobra.Command) {
	flags := cmd.Flags()
	flags.StringVar(&m.isolation, "isolation", "", "the isolation `TIER`")
	flags.IntVar(&m.cpus, "cpus", 0, "most CPUs that it may use")
	flags.Var(&m.memory, "memory", "most memory that it may use, such as 512m or 2g")
	flags.Var(&m.disk, "disk", "most that it may write, such as 10g")
	flags.VarP(&m.env, "env", "e", "set the variable `NAME[=VALUE]`; a bare name copies it from here (repeatable)")
	// Zero stands for "not given", and help would show it as the default.
	flags.Lookup("memory").DefValue, flags.Lookup("disk").DefValue = "0", "0"
}

// apply puts the flags in a request. Options that E2B lacks travel as metadata.
func (m *machineFlags) apply(cmd *cobra.Command, request *apiv1.NewSandbox) error {
	request.EnvVars = m.env.pairs
	if m.isolation != "" {
		request.Metadata["hutch.isolation"] = m.isolation
	}
	return setAmounts(cmd, request, map[string]int64{"cpus": int64(m.cpus), "memory": int64(m.memory), "disk": int64(m.disk)})
}

type createFlags struct {
	machine         machineFlags
	network         networkFlags
	timeout, idle   duration
	onTimeout       string
	wake, filesOnly bool
	metadata        pairs
	volumes, mounts []string
}

func createCommand() *cobra.Command {
	f := createFlags{timeout: defaultLifetime, onTimeout: "kill"}
	cmd := withJSON(&cobra.Command{
		Use:   "create [TEMPLATE]",
		Short: "Create a sandbox and print its id",
		Long: `Create a sandbox from a template or a snapshot, by default "base", and print its
id. Its network is open, as through the API, unless you give --allow or --egress.`,
		Example: `  id=$(hutch create --memory 2g --timeout 8h --metadata task=42)
  hutch create --allow api.example.com --secret API_KEY@api.example.com
  hutch create my-snapshot --volume cache:/cache --on-timeout pause`,
		Args:              arguments(0, 1),
		ValidArgsFunction: complete(templateNames),
		RunE: func(cmd *cobra.Command, args []string) error {
			request, err := f.request(cmd, append(args, "base")[0])
			if err != nil {
				return err
			}
			c, err := connect(cmd)
			if err != nil {
				return err
			}
			if request.FromImageRegistry, err = imageLogin(cmd.Context(), request.TemplateID); err != nil {
				return err
			}
			made, err := client.Decode[apiv1.Sandbox](c.CreateSandbox(cmd.Context(), nil, request))
			if err != nil {
				return err
			}
			return printMade(cmd, made.SandboxID, made)
		},
	})
	f.machine.add(cmd)
	f.network.add(cmd, "")
	flags := cmd.Flags()
	flags.Var(&f.timeout, "timeout", "how long it may run")
	choiceFlag(cmd, &f.onTimeout, "on-timeout", "what happens then; pause-files keeps no memory", "kill", "pause", "pause-files")
	flags.BoolVar(&f.wake, "wake", false, "resume it, when paused, on any request to it")
	flags.Var(&f.idle, "pause-when-idle", "pause it after this long with no request, until the next")
	flags.BoolVar(&f.filesOnly, "files-only", false, "from a snapshot, take its files and leave its memory behind")
	flags.VarP(&f.metadata, "metadata", "m", "label it with `KEY=VALUE` (repeatable)")
	flags.StringArrayVarP(&f.volumes, "volume", "v", nil, "mount a volume: `NAME:PATH` (repeatable)")
	flags.StringArrayVar(&f.mounts, "mount", nil, "show a directory that the server allows, read-only by default: `HOST:PATH[:rw]` (repeatable)")
	return cmd
}

func (f *createFlags) request(cmd *cobra.Command, template string) (apiv1.NewSandbox, error) {
	request := apiv1.NewSandbox{
		TemplateID: template,
		Timeout:    f.timeout.seconds(),
		AutoPause:  f.onTimeout != "kill",
		AutoResume: apiv1.AutoResume{Enabled: f.wake},
		Metadata:   map[string]string{},
	}
	maps.Copy(request.Metadata, f.metadata)
	if f.onTimeout == "pause-files" {
		if f.wake {
			return request, usagef("--wake needs the sandbox's memory; use --on-timeout pause")
		}
		request.AutoPauseMemory = new(false)
	}
	if f.filesOnly {
		request.Metadata["hutch.restore"] = "files"
	}
	if f.idle > 0 {
		request.Metadata["hutch.idle"] = f.idle.String()
	}
	for _, volume := range f.volumes {
		name, path, ok := strings.Cut(volume, ":")
		if !ok {
			return request, usagef("--volume %q has no path; write it like %s:/data", volume, volume)
		}
		request.VolumeMounts = append(request.VolumeMounts, apiv1.VolumeMount{Name: name, Path: path})
	}
	if len(f.mounts) > 0 {
		mounts, err := mountsOption(f.mounts)
		if err != nil {
			return request, err
		}
		request.Metadata["hutch.mounts"] = mounts
	}
	if err := f.machine.apply(cmd, &request); err != nil {
		return request, err
	}
	return request, f.network.apply(cmd, &request)
}

func mountsOption(mounts []string) (string, error) {
	var absolute []string
	for _, mount := range mounts {
		source, rest, ok := strings.Cut(mount, ":")
		source, err := filepath.Abs(source)
		if !ok || err != nil || strings.Contains(source+rest, ",") {
			return "", usagef("--mount %q is not HOST:PATH[:rw]; write it like /srv/data:/data, with no commas", mount)
		}
		absolute = append(absolute, fmt.Sprintf("%s:%s", source, rest))
	}
	return strings.Join(absolute, ","), nil
}
