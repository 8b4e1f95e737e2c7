package cli

import (
	"context"
	"errors"
	"log/slog"

	"github.com/spf13/cobra"

	"github.com/hutchbox/hutch/internal/api"
	"github.com/hutchbox/hutch/internal/apiv1"
	"github.com/hutchbox/hutch/internal/auth"
	"github.com/hutchbox/hutch/internal/client"
	"github.com/hutchbox/hutch/internal/server"
)

func withPrivateServer(cmd *cobra.Command, use func(*client.Client) error) (err error) {
	settings := newServerSettings()
	if err := settings.load(cmd); err != nil {
		return err
	}
	if err := settings.sizeFromHost(); err != nil {
		return err
	}
	log := slog.New(slog.NewTextHandler(cmd.ErrOrStderr(), &slog.HandlerOptions{Level: slog.LevelError}))
	// Only Close ends the server, so that it always tidies up.
	embedded, err := server.Embed(context.WithoutCancel(cmd.Context()), server.EmbedOptions{Settings: settings.Settings, Log: log})
	if err != nil {
		return err
	}
	defer func() {
		if closeErr := embedded.Close(); closeErr != nil {
			err = errors.Join(err, closeErr)
		}
	}()
	c, err := runClient(embedded.Socket, embedded.Key)
	if err != nil {
		return err
	}
	if err := use(c); err != nil {
		return err
	}
	if err := embedded.CollectImages(cmd.Context()); err != nil {
		notef(cmd, "could not remove unused images: %v", err)
	}
	return nil
}

// localOwned lists the templates of the data directory's default project.
func localOwned(cmd *cobra.Command) ([]apiv1.Template, error) {
	catalog, err := openCatalog(cmd)
	if err != nil {
		return nil, err
	}
	owned, err := catalog.AllOwned(auth.DefaultProject)
	return api.DescribeOwned(owned), errors.Join(err, catalog.Close())
}
