package cli

import (
	"errors"
	"log/slog"
	"os"
	"os/signal"
	"slices"
	"syscall"

	"github.com/schollz/progressbar/v3"
	"github.com/spf13/cobra"

	"github.com/hutchbox/hutch/internal/apiv1"
	"github.com/hutchbox/hutch/internal/template"
	"github.com/hutchbox/hutch/internal/termtext"
)

func openCatalog(cmd *cobra.Command) (*template.Catalog, error) {
	settings := newServerSettings()
	if err := settings.load(cmd); err != nil {
		return nil, err
	}
	data, err := settings.OpenData()
	if err != nil {
		return nil, err
	}
	return template.NewCatalog(template.Options{
		Data: data, Settings: settings.Template, AllowHost: true, Log: slog.New(slog.DiscardHandler),
	}), nil
}

// needsBuilding reports that name is a built-in with no usable build.
func needsBuilding(cmd *cobra.Command, name string) bool {
	templates, _ := localTemplates(cmd) // whoever uses the template reports the error
	return slices.ContainsFunc(templates, func(t apiv1.Template) bool {
		state := template.State(t.Status)
		return t.Name == name && state != template.Ready && state != template.Outdated
	})
}

func localTemplates(cmd *cobra.Command) ([]apiv1.Template, error) {
	catalog, err := openCatalog(cmd)
	if err != nil {
		return nil, err
	}
	var templates []apiv1.Template
	for _, info := range catalog.List() {
		templates = append(templates, apiv1.Template{
			Name: info.Name, Status: string(info.State), Reason: info.Error, BuiltAt: info.BuiltAt, SizeBytes: info.Size,
		})
	}
	return templates, catalog.Close()
}

func pullLocally(cmd *cobra.Command, name string, afresh bool) (err error) {
	ctx, stop := signal.NotifyContext(cmd.Context(), syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP)
	defer stop()
	catalog, err := openCatalog(cmd)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, catalog.Close()) }()
	pull := catalog.Pull
	if afresh {
		pull = catalog.Rebuild
	}
	meter := buildMeter{cmd: cmd, name: name}
	defer meter.clear()
	if err = pull(ctx, name, meter.show); ctx.Err() != nil {
		return errors.New("the build was interrupted, and nothing of it is kept")
	}
	return err
}

// buildMeter shows a bar on a terminal, and otherwise a line for each step.
type buildMeter struct {
	cmd        *cobra.Command
	name, step string
	bar        *progressbar.ProgressBar
}

func (m *buildMeter) show(p template.Progress) {
	if !isTerminal(os.Stderr) {
		if p.Step != m.step {
			notef(m.cmd, "%s: %s", m.name, p.Step)
		}
		m.step = p.Step
		return
	}
	if m.bar == nil {
		m.bar = progressbar.NewOptions(100, progressbar.OptionSetWriter(os.Stderr),
			progressbar.OptionSetWidth(20), progressbar.OptionSetPredictTime(false))
	}
	m.bar.Describe(termtext.Escape(m.name + ": " + p.Step))
	_ = m.bar.Set(p.Percent)
}

func (m *buildMeter) clear() {
	if m.bar != nil {
		_ = m.bar.Clear()
	}
}
