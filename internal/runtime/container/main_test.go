package container_test

import (
	"context"
	"log/slog"
	"os"
	"path/filepath"
	"testing"

	"github.com/hutchbox/hutch/internal/datadir"
	"github.com/hutchbox/hutch/internal/runtime/container"
	"github.com/hutchbox/hutch/internal/runtime/contract"
	"github.com/hutchbox/hutch/internal/sandbox"
	"github.com/hutchbox/hutch/test/fixture"
)

// A copy of this program, run as another user, is told where its fixtures are.
const (
	programsVariable = "HUTCH_TEST_BIN"
	imageVariable    = "HUTCH_TEST_IMAGE"
)

var programs, baseImage = os.Getenv(programsVariable), os.Getenv(imageVariable)

func TestMain(m *testing.M) {
	if baseImage == "" {
		data, base, err := fixture.Base(context.Background())
		if baseImage = filepath.Join(data.Images(), base.Root.Image); err == nil {
			programs, err = fixture.Programs()
		}
		if err != nil {
			panic(err)
		}
	}
	m.Run()
}

func tier(settings container.Settings) contract.Tier {
	return contract.Tier{Image: baseImage, SharedKernel: true, Open: func(t testing.TB, data datadir.Dir) sandbox.Runtime {
		runtime, err := container.Open(context.Background(), container.Options{
			Data: data, Live: data.Live(), Settings: settings, Programs: programs, Keeper: filepath.Join(programs, "hutch"),
			Log: slog.New(slog.NewTextHandler(t.Output(), &slog.HandlerOptions{Level: slog.LevelDebug})),
		})
		if err != nil {
			t.Fatal(err)
		}
		return runtime
	}}
}

func TestContract(t *testing.T) { contract.Run(t, tier(container.Settings{})) }
