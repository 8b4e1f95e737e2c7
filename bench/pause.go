package main

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"

	"github.com/hutchbox/hutch/test/harness"
)

func init() {
	groups["pause"] = benchPause
	groups["pause-data"] = benchPauseData
}

// cycleTimes are the times of the three operations that save or restore.
type cycleTimes struct{ pause, resume, fork samples }

func benchPause(b *bench) {
	const rounds = 25
	s := harness.Start(b, harness.Options{Flags: []string{"--pool", "0"}})
	runsc := runscBaseline(b)
	var times cycleTimes
	for range rounds {
		runsc.sample()
		times.add(b, s, "true")
	}
	b.compare("pause", times.pause, runsc.name, runsc.times, 0.5)
	b.compare("resume until the guest answers", times.resume, runsc.name, runsc.times, 0.8)
	b.compare("fork of one until it answers", times.fork, runsc.name, runsc.times, 1.2)
}

func benchPauseData(b *bench) {
	const rounds = 3
	s := harness.Start(b, harness.Options{Flags: []string{"--pool", "0"}})
	var small, large cycleTimes
	for _, size := range []struct {
		name      string
		megabytes int
		times     *cycleTimes
	}{{"100 MB", 100, &small}, {"1 GB", 1000, &large}} {
		source := writeRandom(b, int64(size.megabytes)*1e6)
		var copies samples
		for range rounds {
			timeCopy(b, source, &copies)
			size.times.add(b, s, fmt.Sprintf(`python -c 'import os, sys
block = os.urandom(10**6)
for _ in range(%d): sys.stdout.buffer.write(block)' >data`, size.megabytes))
		}
		b.compare("pause, "+size.name+" written", size.times.pause, "copy with fsync", copies, 0)
		b.compare("resume, "+size.name, size.times.resume, "copy with fsync", copies, 0)
		b.compare("fork, "+size.name, size.times.fork, "copy with fsync", copies, 0)
	}
	b.compare("pause, 1 GB", large.pause, "100 MB", small.pause, 10)
	b.compare("resume, 1 GB", large.resume, "100 MB", small.resume, 10)
	b.compare("fork, 1 GB", large.fork, "100 MB", small.fork, 10)
}

// add runs script in a new sandbox, then pauses, resumes and forks it.
func (t *cycleTimes) add(b *bench, s *harness.Server, script string) {
	box := s.Create(b, nil)
	box.Run(b, script).OK(b)
	rest()
	t.pause.time(func() { box.Pause(b) })
	rest()
	t.resume.time(func() {
		box.Connect(b)
		askGuest(b, box)
	})
	rest()
	forks := []struct{ Sandbox harness.Sandbox }{}
	t.fork.time(func() {
		s.Call(b, http.MethodPost, box.Path()+"/fork", harness.Object{"count": 1}).Want(b, http.StatusCreated, "sandboxID").Decode(b, &forks)
		forks[0].Sandbox.Server = s
		askGuest(b, &forks[0].Sandbox)
	})
	forks[0].Sandbox.Kill(b)
	box.Kill(b)
}

// askGuest makes a call that only the guest can answer.
func askGuest(b *bench, box *harness.Sandbox) {
	box.Call(b, http.MethodPost, "/process.Process/List", harness.Object{}, "Connect-Protocol-Version", "1").Want(b, http.StatusOK)
}

// writeRandom makes a file on the data directory's disk.
func writeRandom(b *bench, bytes int64) string {
	file, err := os.Create(filepath.Join(harness.Dir(b), "source"))
	b.must(err)
	_, err = io.CopyN(file, rand.Reader, bytes)
	b.must(errors.Join(err, file.Sync(), file.Close()))
	return file.Name()
}

func timeCopy(b *bench, source string, times *samples) {
	target := source + ".copy"
	rest()
	times.time(func() {
		harness.Cmd{Args: []string{"dd", "if=" + source, "of=" + target, "bs=1M", "conv=fsync"}}.Run(b).OK(b)
	})
	b.must(os.Remove(target))
}
