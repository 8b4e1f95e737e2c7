package cli

import (
	"errors"
	"log/slog"
	"os"
	"slices"

	"github.com/schollz/progressbar/v3"
	"github.com/spf13/cobra"

	"github.com/hutchbox/hutch/internal/apiv1"
	"github.com/hutchbox/hutch/internal/auth"
	"github.com/hutchbox/hutch/internal/template"
	"github.com/hutchbox/hutch/internal/termtext"
)

func openCatalog(cmd *cobra.Command) (*template.Catalog, error) {
	settings := newServerSettings()
	if err := settings.load(cmd); err != nil {
		return nil, err
	}
	if err := settings.Template.Validate(); err != nil {
		return nil, err
	}
	data, err := settings.OpenData()
	if err != nil {
		return nil, err
	}
	return template.NewCatalog(template.Options{
		Data: data, Settings: settings.Template, AllowHost: true, DiskReserve: settings.Sandbox.DiskReserve,
		Log: slog.New(slog.DiscardHandler),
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
	images, err := catalog.ListImages(auth.DefaultProject)
	var templates []apiv1.Template
	for _, info := range append(catalog.List(), images...) {
		templates = append(templates, apiv1.Template{
			Name: info.Name, Status: string(info.State), Reason: info.Error, BuiltAt: info.BuiltAt, SizeBytes: info.Size,
		})
	}
	return templates, errors.Join(err, catalog.Close())
}

// buildMeter shows a bar on a terminal, and otherwise a line for each step.
type buildMeter struct {
	cmd        *cobra.Command
	name, step string
	// lines is set if others write to the terminal too.
	lines bool
	bar   *progressbar.ProgressBar
}

func (m *buildMeter) show(p template.Progress) {
	if m.lines || !isTerminal(os.Stderr) {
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
