package test

import (
	"errors"
	"path/filepath"
	"strings"
	"testing"

	"github.com/hutchbox/hutch/internal/server"
	"github.com/hutchbox/hutch/test/harness"
)

func TestAnExistingFolderCanBeRenamed(t *testing.T) {
	harness.NeedsGVisor(t, "a file server to move a folder's entries")
	t.Parallel()
	asRootAndUser(t, func(t *testing.T, user bool) {
		d := newDesk(t, user, `mkdir -p src full other empty; ln -s b src/link; echo x | tee full/x > other/y
			`+smallRepo+`echo MARKER > src/.env; chmod 750 src/deep`)
		run := d.agent(`cat src/deep/c; git mv src lib; cat lib/deep/c lib/link; stat -c %a lib/deep; ls -A lib; [ ! -e src ]
			rename() { perl -e 'rename $ARGV[0], $ARGV[1] or print "$!\n"' "$@"; }
			rename other full; cat other/y; rename other empty; cat empty/y; git status --short -- src lib`)
		const want = "three\nthree\ntwo\n750\nb\ndeep\nlink\nDirectory not empty\nx\nx\nR  src/b -> lib/b\nR  src/deep/c -> lib/deep/c\nR  src/link -> lib/link\n"
		if run.Stdout != want {
			t.Fatalf("got %v", run)
		}
		d.hutch("apply").OK(t)
		d.want(`cat lib/deep/c src/.env empty/y; ls -A src`, "three\nMARKER\nx\n.env")
	})
}

func TestDiskBoundsTheWorkspace(t *testing.T) {
	t.Parallel()
	d := newDesk(t, true, smallRepo+`head -c 70M /dev/zero > large`)
	const fill = `echo kept > a; for i in 1 2 3 4 5; do head -c 20M /dev/zero > fill$i; done; sleep 50`
	run := d.hutch("run", "--name", "big", "--disk", "64m", "--", "sh", "-c", fill)
	if run.Code != 125 {
		t.Fatalf("got %v", run)
	}
	wantText(t, run.Stderr, "passed 64MiB", "--disk", "hutch apply big")
	d.agent(`sleep 0.3; rm fill*; grep kept a`, "--name", "big", "--disk", "64m")
}

func TestAKilledHutchLosesNothingThatWasInstalledAWhileAgo(t *testing.T) {
	t.Parallel()
	d := newDesk(t, true, smallRepo)
	run := d.start("--name", "kept")
	run.do(`head -c 1M /dev/urandom > ~/installed; sha256sum ~/installed > sum; head -c 4M /dev/urandom > ~/later`)
	harness.Eventually(t, func() error {
		dirs, _ := filepath.Glob(d.server.Data + "/work/kept-*/sandbox")
		if kept, _ := server.ReadKept(strings.Join(dirs, "")); kept == nil || kept.Snapshot.Save.Size < 4<<20 {
			return errors.New("it is not saved yet")
		}
		return nil
	})
	run.do(`sha256sum -c sum`)
	_ = run.cmd.Process.Kill()
	run.end()
	d.agent(`sha256sum -c sum`, "--name", "kept")
	d.want(`ls "$HUTCH_DATA"/work/kept-*/sandbox/saves | wc -l`, "1")
}

func TestSecretsAddedDuringARunAreMaskedOrReported(t *testing.T) {
	t.Parallel()
	d := newDesk(t, false, `mkdir web; echo '{}' > web/package.json; `+smallRepo+`echo MARKER > old.pem`)
	out := d.sh(`coproc RUN { "$0" run -- bash 2>&1; }; exec 3<&"${RUN[0]}" 4>&"${RUN[1]}"
		echo 'echo ready' >&4; until read -r line <&3 && [ "$line" = ready ]; do [ -n "$line" ]; done
		echo MARKER | tee web/.env .env.production .npmrc src/new.pem > /dev/null
		echo 'sleep 1; echo readable: $(grep -rl MARKER .).; exit' >&4; cat <&3`)
	wantText(t, out, "readable: ./src/new.pem.", "added while it ran: src/new.pem", "!old.pem")
}
