package cli

import (
	"context"
	"errors"
	"fmt"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/hutchbox/hutch/internal/auth"
	"github.com/hutchbox/hutch/internal/oci"
	"github.com/hutchbox/hutch/internal/server"
	"github.com/hutchbox/hutch/internal/template"
)

// prepareLocally builds, pulls or loads name in the data directory, for the
// default project, and returns the ids of what is then ready. alone says that it
// has the terminal to itself.
func prepareLocally(cmd *cobra.Command, name string, afresh, alone bool) (ids []string, err error) {
	ctx, stop := signal.NotifyContext(cmd.Context(), syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP)
	defer stop()
	catalog, release, err := catalogFor(ctx, cmd, name)
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, release()) }()
	meter := buildMeter{cmd: cmd, name: name, lines: !alone}
	defer meter.clear()
	ids = []string{name}
	switch file, isArchive := oci.ArchivePath(name); {
	case isArchive:
		ids, err = catalog.LoadArchive(ctx, auth.DefaultProject, file, meter.show)
	case afresh && !oci.IsReference(name):
		err = catalog.Rebuild(ctx, name, meter.show)
	default:
		err = catalog.Prefetch(ctx, template.ImageRequest{Project: auth.DefaultProject, Ref: name, Progress: meter.show})
	}
	if err != nil && ctx.Err() != nil && oci.IsReference(name) {
		return nil, fmt.Errorf("the pull of %s was interrupted; the layers that had arrived are kept", name)
	} else if err != nil && ctx.Err() != nil {
		return nil, errors.New("the build was interrupted, and nothing of it is kept")
	}
	return ids, err
}

// catalogFor returns a private server's catalog if name can be built only in a sandbox.
func catalogFor(ctx context.Context, cmd *cobra.Command, name string) (_ *template.Catalog, release func() error, err error) {
	settings := newServerSettings()
	if err := settings.load(cmd); err != nil {
		return nil, nil, err
	}
	if !settings.Template.BuildsInSandbox(name) {
		catalog, err := openCatalog(cmd)
		return catalog, func() error { return catalog.Close() }, err
	}
	if err := settings.sizeFromHost(); err != nil {
		return nil, nil, err
	}
	private, err := server.Embed(context.WithoutCancel(ctx), server.EmbedOptions{Settings: settings.Settings})
	if err != nil {
		return nil, nil, err
	}
	return private.Templates(), private.Close, nil
}

// prepareForRun makes name ready where the user can watch, and returns its id.
func prepareForRun(cmd *cobra.Command, name string) (string, error) {
	if name == template.Host || !needsPreparing(cmd, name) {
		return name, nil
	}
	ids, err := prepareLocally(cmd, name, false, true)
	if err != nil {
		return "", err
	}
	if len(ids) != 1 {
		return "", fmt.Errorf("%s holds %d images, which are now loaded; choose one, such as --template %s", name, len(ids), ids[0])
	}
	return ids[0], nil
}

func needsPreparing(cmd *cobra.Command, name string) bool {
	if !oci.IsReference(name) {
		return isArchive(name) || needsBuilding(cmd, name)
	}
	catalog, err := openCatalog(cmd)
	if err != nil {
		return false // the run reports it
	}
	defer catalog.Close()
	return !catalog.Knows(auth.DefaultProject, name)
}
