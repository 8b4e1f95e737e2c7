package main

import (
	"fmt"
	"io/fs"
	"path/filepath"
	"strings"
	"time"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"github.com/hutchbox/hutch/test/harness"
	"github.com/hutchbox/hutch/test/registry"
)

func init() { groups["images"] = benchImages }

// benchImages pulls images that each add one small layer to a common base.
func benchImages(b *bench) {
	const count = 50
	r := registry.Start(b)
	base := registry.System(b, "git", "perl", "cat", "ls")
	pull := []string{"template", "pull"}
	for i := range count {
		task := registry.Layer(b, registry.Text("testbed/task", strings.Repeat(fmt.Sprintln(i), 20_000)))
		pull = append(pull, r.Push(b, fmt.Sprint("task:", i), registry.Image(b, v1.Config{}, base, task)))
	}
	s := harness.Start(b, harness.Options{Flags: []string{"--egress-allow-private", r.Host}})
	before := diskUnder(b, filepath.Join(s.Data, "images"))
	rest()
	var first, again, create samples
	first.time(func() { s.CLI(b, pull...).OK(b) })
	used := diskUnder(b, filepath.Join(s.Data, "images")) - before
	again.time(func() { s.CLI(b, pull...).OK(b) })
	for _, id := range pull[2:7] {
		create.time(func() { s.Create(b, harness.Object{"templateID": id}).Run(b, "true").OK(b) })
		time.Sleep(time.Second) // the pool restocks meanwhile
	}
	b.print(row{name: fmt.Sprintf("pull %d small images on one base", count), times: first,
		result: fmt.Sprintf("%.0f MiB on disk, %.1f MiB each; downloads of the base: %d", used, used/count, r.Count(registry.Digest(b, base)))})
	b.compare("pull them again, unchanged", again, "the first pull", first, 0)
	b.print(row{name: "first create and command on a pulled image", times: create})
}

// diskUnder returns the size of a folder's files, in MiB.
func diskUnder(b *bench, dir string) (mib float64) {
	b.must(filepath.WalkDir(dir, func(_ string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		info, err := entry.Info()
		if err == nil {
			mib += float64(info.Size()) / (1 << 20)
		}
		return err
	}))
	return mib
}
