// Command pack builds hutch's packages. Run it with `make dist`, from the top of
// the checkout. The same commit always gives the same bytes.
package main

import (
	"crypto/sha256"
	"errors"
	"flag"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sync/errgroup"
)

var platforms = []string{"linux/amd64", "linux/arm64", "darwin/amd64", "darwin/arm64"}

const sumsFile = "SHA256SUMS"

func main() {
	out := flag.String("out", "dist", "the `folder` to write")
	only := flag.String("platforms", strings.Join(platforms, ","), "the `list` to build for")
	version := flag.String("version", "", "the `version`, in place of the one that git gives")
	flag.Parse()
	if err := run(*out, strings.Split(*only, ","), *version); err != nil {
		fmt.Fprintln(os.Stderr, "pack:", err)
		os.Exit(1)
	}
}

func run(out string, chosen []string, version string) error {
	if flag.NArg() > 0 {
		return fmt.Errorf("unexpected argument %q; see -help", flag.Arg(0))
	}
	for _, platform := range chosen {
		if !slices.Contains(platforms, platform) {
			return fmt.Errorf("there is no platform %q; choose from %s", platform, strings.Join(platforms, ","))
		}
	}
	r, err := describeRelease(version)
	if err != nil {
		return err
	}
	products := map[string][]byte{}
	for _, platform := range chosen {
		fmt.Fprintln(os.Stderr, "building hutch", r.version, "for", platform)
		if err := r.pack(platform, products); err != nil {
			return fmt.Errorf("%s: %w", platform, err)
		}
	}
	return publish(out, products)
}

// pack adds one platform's files to products.
func (r release) pack(platform string, products map[string][]byte) error {
	b, err := r.build(platform)
	if err != nil {
		return err
	}
	type product struct {
		name string
		make func() ([]byte, error)
	}
	wanted := []product{{b.name() + ".tar.gz", b.tarball}}
	if b.os == "linux" {
		wanted = append(wanted,
			product{fmt.Sprintf("hutch_%s_%s.deb", r.version, b.arch), b.deb},
			product{b.name() + ".oci.tar", b.image},
			product{"compose.yaml", r.compose},
			product{"seccomp.json", func() ([]byte, error) { return os.ReadFile("deploy/seccomp.json") }})
	}
	made := make([][]byte, len(wanted))
	var group errgroup.Group
	for i, p := range wanted {
		group.Go(func() (err error) {
			made[i], err = p.make()
			return err
		})
	}
	err = group.Wait()
	for i, p := range wanted {
		products[p.name] = made[i]
	}
	return err
}

// publish replaces the files of the last run, and touches no other.
func publish(out string, products map[string][]byte) error {
	if err := os.MkdirAll(out, 0o755); err != nil {
		return err
	}
	earlier, _ := os.ReadFile(filepath.Join(out, sumsFile))
	for line := range strings.Lines(string(earlier)) {
		if _, name, _ := strings.Cut(strings.TrimSpace(line), "  "); strings.HasPrefix(name, "hutch_") && name == filepath.Base(name) {
			if err := os.Remove(filepath.Join(out, name)); err != nil && !errors.Is(err, os.ErrNotExist) {
				return err
			}
		}
	}
	var sums []byte
	for _, name := range slices.Sorted(maps.Keys(products)) {
		if err := os.WriteFile(filepath.Join(out, name), products[name], 0o644); err != nil {
			return err
		}
		sums = fmt.Appendf(sums, "%x  %s\n", sha256.Sum256(products[name]), name)
		fmt.Println(filepath.Join(out, name))
	}
	return os.WriteFile(filepath.Join(out, sumsFile), sums, 0o644)
}
