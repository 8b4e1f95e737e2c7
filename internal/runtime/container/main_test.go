package container_test

import (
	"context"
	"encoding/json"
	"log/slog"
	"os"
	"path/filepath"
	"testing"

	"github.com/hutchbox/hutch/internal/datadir"
	"github.com/hutchbox/hutch/internal/runtime/container"
	"github.com/hutchbox/hutch/internal/runtime/contract"
	"github.com/hutchbox/hutch/internal/sandbox"
	"github.com/hutchbox/hutch/test/harness"
)

// fixturesVariable tells a copy of this program, run as another user, where
// hutch, the image and a store to share are.
const fixturesVariable = "HUTCH_TEST_FIXTURES"

type fixtures struct{ Programs, Image, Store string }

// The harness gives the tests an ordinary user with subordinate ids.
func TestMain(m *testing.M) {
	if os.Getenv(fixturesVariable) == "" {
		harness.Main(m.Run)
	}
	m.Run()
}

func findFixtures(t *testing.T) (f fixtures) {
	if given := os.Getenv(fixturesVariable); given != "" {
		must(t, json.Unmarshal([]byte(given), &f))
		return f
	}
	if os.Geteuid() != 0 {
		t.Skip("only root can give the tests' user subordinate ids")
	}
	images, _ := filepath.Glob(harness.NewData(t, false) + "/images/*.erofs")
	f = fixtures{Programs: harness.Program(""), Image: filepath.Join(harness.Dir(t), filepath.Base(images[0]))}
	must(t, os.Link(images[0], f.Image))
	return f
}

func (f fixtures) tier(settings container.Settings) contract.Tier {
	return contract.Tier{Image: f.Image, SharedKernel: true, Open: func(t testing.TB, data datadir.Dir) sandbox.Runtime {
		if store := filepath.Join(data.Cache(), container.Tier); f.Store != "" && os.MkdirAll(data.Cache(), 0o700) == nil {
			_ = os.Symlink(f.Store, store) // it is there after a reopening
		}
		runtime, err := container.Open(context.Background(), container.Options{
			Data: data, Live: data.Live(), Settings: settings, Programs: f.Programs, Keeper: filepath.Join(f.Programs, "hutch"),
			Log: slog.New(slog.NewTextHandler(t.Output(), nil)),
		})
		must(t, err)
		return runtime
	}}
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
