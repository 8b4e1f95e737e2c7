package gvisor_test

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"testing"

	"github.com/hutchbox/hutch/internal/datadir"
	"github.com/hutchbox/hutch/internal/runtime/contract"
	"github.com/hutchbox/hutch/internal/runtime/gvisor"
	"github.com/hutchbox/hutch/internal/sandbox"
	"github.com/hutchbox/hutch/test/fixture"
)

// A copy of this program, run as another user or as a server to kill, is told
// where its fixtures are.
const (
	programsVariable = "HUTCH_TEST_BIN"
	imageVariable    = "HUTCH_TEST_IMAGE"
)

var programs, image = os.Getenv(programsVariable), os.Getenv(imageVariable)

func TestMain(m *testing.M) {
	if data := os.Getenv(serverVariable); data != "" {
		fmt.Fprintln(os.Stderr, serveUntilKilled(data))
		os.Exit(1)
	}
	if err := findFixtures(); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	m.Run()
}

func findFixtures() (err error) {
	if image != "" {
		return nil
	}
	if programs, err = fixture.Programs(); err != nil {
		return err
	}
	data, base, err := fixture.Base(context.Background())
	image = filepath.Join(data.Images(), base.Root.Image)
	return err
}

func options(t testing.TB, data datadir.Dir) gvisor.Options {
	return gvisor.Options{
		Data:     data,
		Live:     data.Live(),
		Settings: gvisor.Settings{Programs: programs},
		Log:      slog.New(slog.NewTextHandler(t.Output(), nil)),
	}
}

// tier is gVisor, with its options changed by each of changes.
func tier(changes ...func(*gvisor.Options)) contract.Tier {
	return contract.Tier{Image: image, Memory: true, Open: func(t testing.TB, data datadir.Dir) sandbox.Runtime {
		opts := options(t, data)
		for _, change := range changes {
			change(&opts)
		}
		runtime, err := gvisor.Open(context.Background(), opts)
		if err != nil {
			t.Fatal(err)
		}
		return runtime
	}}
}
