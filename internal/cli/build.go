package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"path"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/hutchbox/hutch/internal/apiv1"
	"github.com/hutchbox/hutch/internal/client"
	"github.com/hutchbox/hutch/internal/dockerfile"
	"github.com/hutchbox/hutch/internal/oci"
	"github.com/hutchbox/hutch/internal/size"
	"github.com/hutchbox/hutch/internal/termtext"
)

type templateBuilder struct {
	source       dockerfile.Options
	args         variables
	start, ready string
	noCache      bool
	cpus         int
	memory       size.Bytes
}

func templateBuildCommand() *cobra.Command {
	var b templateBuilder
	cmd := &cobra.Command{
		Use:   "build NAME[:TAG] [PATH]",
		Short: "Build a template from a Dockerfile or a devcontainer.json; needs no server",
		Long: `Build a template from the Dockerfile or devcontainer.json in PATH, which is the
current folder by default. Each step runs in a sandbox, and is cached.`,
		Example: `  hutch template build myapp
  hutch template build myapp:v2 . --start 'npm start' --ready 'curl -sf localhost:3000'`,
		Args: arguments(1, 2),
		RunE: b.run,
	}
	flags := cmd.Flags()
	flags.StringVarP(&b.source.File, "file", "f", "", "the Dockerfile or devcontainer.json `FILE`, if it is not in its usual place")
	flags.Var(&b.args, "build-arg", "give an ARG its value, as `NAME[=VALUE]`")
	flags.StringVar(&b.source.Target, "target", "", "build this `STAGE` instead of the last")
	flags.StringVar(&b.start, "start", "", "a `COMMAND` that is already running in every new sandbox")
	flags.StringVar(&b.ready, "ready", "", "a `COMMAND` that succeeds once the start command is ready (default: wait 20 s)")
	flags.BoolVar(&b.noCache, "no-cache", false, "run every step afresh")
	flags.IntVar(&b.cpus, "cpus", 0, "give the build and the template's sandboxes `N` CPUs")
	flags.Var(&b.memory, "memory", "give them this much memory")
	return cmd
}

func (b *templateBuilder) run(cmd *cobra.Command, args []string) error {
	b.source.Path, b.source.Args = ".", b.args.pairs
	if len(args) > 1 {
		b.source.Path = args[1]
	}
	if b.memory > 0 && b.memory < size.MiB {
		return usagef("--memory needs a unit, such as 2g")
	}
	plan, err := dockerfile.Read(b.source)
	if err != nil {
		return err
	}
	for _, note := range plan.Notes {
		notef(cmd, "%s", note)
	}
	plan.Build.StartCmd, plan.Build.ReadyCmd, plan.Build.Force = b.start, b.ready, b.noCache
	for i, stage := range plan.Build.Stages {
		// Only an image with an owner's name in it can be private.
		if strings.Contains(stage.From, "/") {
			login, err := oci.DockerLogin(cmd.Context(), stage.From)
			if err != nil {
				return err
			}
			plan.Build.Stages[i].Login = apiv1.BuildLogin{Type: login.Type, Username: login.Username, Password: login.Password}
		}
	}
	signals, stop := catchSignals()
	defer stop()
	err = withAnyServer(cmd, func(c *client.Client) error {
		return interruptible(cmd.Context(), signals, func(ctx context.Context) error {
			return b.build(ctx, cmd, c, args[0], plan)
		})
	})
	if err != nil {
		return err
	}
	return printLine(cmd, args[0])
}

// withAnyServer calls use with the server, or with a private one if none is running.
func withAnyServer(cmd *cobra.Command, use func(*client.Client) error) error {
	c, err := connect(cmd)
	if errors.Is(err, errNoServer) {
		return withPrivateServer(cmd, use)
	}
	if err != nil {
		return err
	}
	return use(c)
}

func (b *templateBuilder) build(ctx context.Context, cmd *cobra.Command, c *client.Client, name string, plan *dockerfile.Plan) (err error) {
	build, err := client.Decode[apiv1.ReservedBuild](c.RequestBuild(ctx, apiv1.NewBuild{Name: name, CPUCount: b.cpus, MemoryMB: int64(b.memory) / size.MiB}))
	if err != nil {
		return err
	}
	defer func() {
		if err != nil {
			ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 5*time.Second)
			defer cancel()
			_ = client.Done(c.CancelBuild(ctx, build.TemplateID, build.BuildID)) // the first error says more
		}
	}()
	for hash, upload := range plan.Uploads {
		if err := sendUpload(ctx, c, build.TemplateID, hash, upload); err != nil {
			return err
		}
	}
	if err := client.Done(c.StartDockerfileBuild(ctx, build.TemplateID, build.BuildID, plan.Build)); err != nil {
		return err
	}
	return followBuild(ctx, cmd, c, build)
}

func sendUpload(ctx context.Context, c *client.Client, templateID, hash string, upload *dockerfile.Upload) error {
	offer, err := client.Decode[apiv1.UploadOffer](c.OfferUpload(ctx, templateID, hash))
	if err != nil || offer.Present {
		return err
	}
	r, w := io.Pipe()
	packed := make(chan error, 1)
	go func() {
		err := upload.Pack(w)
		w.CloseWithError(err)
		packed <- err
	}()
	err = client.Done(c.UploadWithBody(ctx, path.Base(offer.URL), "application/octet-stream", r))
	_ = r.Close()
	if packErr := <-packed; !errors.Is(packErr, io.ErrClosedPipe) {
		return cmp.Or(packErr, err)
	}
	return err
}

// followBuild prints a build's log until it ends.
func followBuild(ctx context.Context, cmd *cobra.Command, c *client.Client, build apiv1.ReservedBuild) error {
	for offset, wait := 0, time.Millisecond; ; {
		status, err := client.Decode[apiv1.BuildStatus](c.GetBuildStatus(ctx, build.TemplateID, build.BuildID, &apiv1.GetBuildStatusParams{LogsOffset: &offset}))
		if err != nil {
			return err
		}
		for _, entry := range status.LogEntries {
			if entry.Level != "error" {
				fmt.Fprintln(cmd.ErrOrStderr(), termtext.Escape(entry.Message))
			}
		}
		switch offset += len(status.LogEntries); {
		case len(status.LogEntries) > 0:
			continue
		case status.Status == "ready":
			return nil
		case status.Status == "error":
			headline, _, _ := strings.Cut(status.Reason.Message, "\n") // the output is above
			return errors.New(headline)
		}
		time.Sleep(wait)
		wait = min(2*wait, 200*time.Millisecond)
	}
}

func templateRemoveCommand() *cobra.Command {
	return &cobra.Command{
		Use:               "rm TEMPLATE[:TAG]...",
		Aliases:           []string{"delete"},
		Short:             "Delete templates that you built, one tag of them, or pulled images; needs no server",
		Args:              arguments(1, anyNumber),
		ValidArgsFunction: completeMany(templateNames),
		RunE: func(cmd *cobra.Command, names []string) error {
			return withAnyServer(cmd, func(c *client.Client) error {
				return each(cmd, names, func(name string) error {
					if err := client.Done(c.DeleteTemplate(cmd.Context(), name)); err != nil {
						return err
					}
					return printLine(cmd, name)
				})
			})
		},
	}
}
