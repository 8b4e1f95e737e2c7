package test

import (
	"image/color"
	"image/png"
	"os"
	"path/filepath"
	"testing"

	"github.com/hutchbox/hutch/test/harness"
)

func TestDesktop(t *testing.T) {
	s := harness.Start(t, harness.Options{Flags: []string{"--pool", "0"}, Templates: []string{"desktop"}})

	t.Run("WorksWithTheStockSDK", func(t *testing.T) { s.NodeTest(t, "test/sdk/desktop.test.mjs") })

	t.Run("TheBrowserExampleReturnsAScreenshotOfItsPage", func(t *testing.T) {
		cmd := harness.Cmd{Dir: harness.Dir(t), Env: s.SDKEnv, Args: []string{harness.Root("node_modules/.bin/tsx"), harness.Root("examples/browser/main.ts")}}
		cmd.Timeout = 3 * harness.Patience
		if got := cmd.Run(t).OK(t); got != "Hello, hutch! 你好 👋" {
			t.Errorf("it printed %q", got)
		}
		file, err := os.Open(filepath.Join(cmd.Dir, "screenshot.png"))
		if err != nil {
			t.Fatal(err)
		}
		defer file.Close()
		screen, err := png.Decode(file)
		if err != nil {
			t.Fatal(err)
		}
		background := color.RGBA{0x1b, 0x5e, 0x20, 0xff}
		if got := color.RGBAModel.Convert(screen.At(900, 700)); got != background {
			t.Errorf("the screen has %v where the page has %v", got, background)
		}
	})
}
