package contract

import (
	"errors"
	"os"
	"path/filepath"
	"strings"

	"github.com/hutchbox/hutch/internal/datadir"
	"github.com/hutchbox/hutch/internal/fault"
	"github.com/hutchbox/hutch/internal/sandbox"
)

// makeFiles changes the root in every way that a save must keep.
const makeFiles = `
mkdir -p /work/empty /work/sticky; cd /work
head -c 300000 /dev/urandom > data; ln data hard; ln -s data soft; mkfifo fifo
chown 1234:5678 data; chmod 4751 data; chmod 1777 sticky; touch -d '2001-02-03 04:05:06.789' data
echo odd > $'new\nline \xff'; echo temporary > /tmp/kept
truncate -s 1T sparse; echo end >> sparse
python3 -SIc 'import os; os.setxattr("data", "user.colour", b"r\0d")'
rm /usr/bin/yes; rm -r /etc/apt; mkdir /etc/apt; touch /etc/apt/only; mv /usr/bin/tac /usr/bin/cat2
`

// describeFiles prints all that makeFiles did.
const describeFiles = `
cd /work; stat -c '%N %F %a %u:%g %h %y' *; stat -c %s data sparse; md5sum data new*; tail -c 4 sparse
test data -ef hard; test ! -e /usr/bin/yes; test ! -e /usr/bin/tac; ls /etc/apt /usr/bin/cat2; cat /tmp/kept
python3 -SIc 'import os; print(os.getxattr("data", "user.colour"))'
`

func savedFilesRestoreAlone(r *Rig) {
	g := r.Boot(r.Spec())
	g.StartCounter()
	want := g.Sh(makeFiles + describeFiles)
	both := g.Snapshot(sandbox.Parts{Files: true, Memory: r.tier.Memory})
	entries, err := os.ReadDir(both)
	r.Must(err)
	for _, entry := range entries {
		if !entry.Type().IsRegular() {
			r.T.Errorf("%s is not a regular file", entry.Name())
		}
		if !strings.HasPrefix(entry.Name(), sandbox.FilesPrefix) {
			r.Must(os.Remove(filepath.Join(both, entry.Name())))
		}
	}
	restored := r.Boot(r.From(both, false))
	r.Must(os.RemoveAll(both))
	restored.Want(describeFiles, want)
	restored.Want(`grep -ls 'i[ ]= 1' /proc/[0-9]*/cmdline || echo no counter`, "no counter")

	// What was restored can be saved again, and still counts against the cap.
	filesOnly := restored.Snapshot(sandbox.Parts{Files: true})
	again := r.Boot(r.From(filesOnly, false))
	again.Want(describeFiles, want)
	if r.capsDisk() {
		again.Want(`head -c 100M /dev/zero 2>&1 > /big | grep -o 'No space left'`, "No space left")
	}
	if _, err := r.Start(r.From(filesOnly, true)); !errors.Is(err, sandbox.ErrMemoryUnusable) {
		r.T.Errorf("restoring memory that was never saved: %v", err)
	}
}

func damagedSaveIsRefused(r *Rig) {
	g := r.Boot(r.Spec())
	g.Sh(`echo whole > /kept`)
	dir := g.Snapshot(sandbox.Parts{Files: true, Memory: r.tier.Memory})
	entries, err := os.ReadDir(dir)
	r.Must(err)
	for _, entry := range entries {
		path := filepath.Join(dir, entry.Name())
		whole, err := os.ReadFile(path)
		r.Must(err)
		r.Must(os.Truncate(path, int64(len(whole)/2)))
		_, err = r.Start(r.From(dir, r.tier.Memory))
		if fault.KindOf(err) != fault.Damaged || !strings.Contains(err.Error(), entry.Name()) {
			r.T.Errorf("with %s cut short: %v", entry.Name(), err)
		}
		r.Must(os.WriteFile(path, whole, 0o600))
	}
	r.Boot(r.From(dir, r.tier.Memory)).Want(`cat /kept`, "whole")
}

// echoOverLoopback leaves a connection open inside the guest. Each line written
// to /tmp/ask goes through it and comes out of /tmp/answer.
const echoOverLoopback = `mkfifo /tmp/ask /tmp/answer; setsid python3 -SIc '
import socket
server = socket.create_server(("127.0.0.1", 0))
near = socket.create_connection(server.getsockname())
far, _ = server.accept()
while True:
    near.send(open("/tmp/ask", "rb").read())
    with open("/tmp/answer", "wb") as answer:
        answer.write(far.recv(100))' &> /dev/null &`

func savedMemoryCarriesOn(r *Rig) {
	const ask = `echo hello > /tmp/ask; cat /tmp/answer`
	parent := r.Boot(r.Spec())
	parent.StartCounter()
	parent.Sh(echoOverLoopback)
	parent.Want(`echo shared > /dev/shm/kept; `+ask, "hello")
	dir := parent.Snapshot(sandbox.Parts{Memory: true})

	child := r.Boot(r.From(dir, true))
	grandchild := r.Boot(r.From(child.Snapshot(sandbox.Parts{Memory: true, Files: true}), true))
	sibling := r.Boot(r.From(dir, true))
	r.Must(os.RemoveAll(dir))
	random := map[string]bool{}
	family := []*Guest{parent, child, grandchild, sibling}
	for _, g := range family {
		g.WantCounting()
		g.Want(`cat /dev/shm/kept; `+ask, "shared\nhello")
		random[g.Sh(`echo `+g.ID()+` >> /mine; head -c 16 /dev/urandom | base64`)] = true
	}
	if len(random) != len(family) {
		r.T.Errorf("clones read the same random bytes: %v", random)
	}
	for _, g := range family {
		g.Want(`cat /mine`, g.ID())
	}
}

func copiedDataDirectoryRestores(r *Rig) {
	original := r.Boot(r.Spec())
	original.StartCounter()
	save, err := filepath.Rel(string(r.Data), original.Snapshot(sandbox.Parts{Memory: true, Files: true}))
	r.Must(err)

	// The copy is taken while the original runs, and must leave it alone.
	copied := NewRig(r.T, r.tier)
	found := copied.Reopen(func() { r.Must(copyTree(copied.Data, r.Data)) })
	for _, m := range found {
		copied.AwaitEnd(m, sandbox.EndCrash)
		r.Must(m.Destroy(r.Ctx))
	}
	copied.Boot(copied.From(copied.Data.Path(save), true)).WantCounting()
	original.WantCounting()
}

// copyTree copies the directories and regular files that to lacks.
func copyTree(to, from datadir.Dir) error {
	return filepath.Walk(string(from), func(path string, info os.FileInfo, err error) error {
		target := to.Path(strings.TrimPrefix(path, string(from)))
		switch {
		case err != nil:
		case info.IsDir():
			err = os.MkdirAll(target, info.Mode())
		case info.Mode().IsRegular():
			if err = CopyFile(target, path, info.Mode()); errors.Is(err, os.ErrExist) {
				err = nil
			}
		}
		return err
	})
}
