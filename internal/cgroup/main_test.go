package cgroup

import (
	"bufio"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"log"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

const roleVariable = "HUTCH_TEST_ROLE"

// tree is the tests' own. On a host that delegates nothing it has no cgroups,
// and the same tests check what is enforced without them.
var tree Tree

// TestMain plays the server, and runs the tests in a child that plays the keeper.
func TestMain(m *testing.M) {
	switch os.Getenv(roleVariable) {
	case "machine":
		obey(os.Stdin)
	case "keeper":
		if err := json.NewDecoder(os.Stdin).Decode(&tree); err != nil {
			log.Fatal(err)
		}
		os.Exit(m.Run())
	default:
		os.Exit(superviseKeeper())
	}
}

func child(role string) *exec.Cmd {
	cmd := exec.Command("/proc/self/exe", os.Args[1:]...)
	cmd.Env, cmd.Stderr = append(os.Environ(), roleVariable+"="+role), os.Stderr
	return cmd
}

func superviseKeeper() int {
	keeper := child("keeper")
	keeper.Stdout = os.Stdout
	orders, err := keeper.StdinPipe()
	if err == nil {
		err = keeper.Start()
	}
	if err != nil {
		log.Fatal(err)
	}
	predicted := Check()
	tree = Delegate(context.Background(), keeper.Process.Pid, os.Geteuid(), os.Getegid())
	if len(predicted) != len(tree.Unenforced) {
		log.Fatalf("Check said %q, and Delegate %q", predicted, tree.Unenforced)
	}
	if err := json.NewEncoder(orders).Encode(tree); err != nil {
		log.Fatal(err)
	}
	_ = keeper.Wait()
	Sweep()
	for _, dir := range tree.distinct() {
		if exists(dir) && !strings.Contains(dir, ".scope/") {
			log.Fatalf("%s outlived its keeper and a sweep", dir)
		}
	}
	return keeper.ProcessState.ExitCode()
}

// obey stands in for a machine's kernel, which holds the guest's memory in a memfd.
func obey(orders io.Reader) {
	memory, err := unix.MemfdCreate("guest", 0)
	chunk := make([]byte, 1<<20)
	for lines := bufio.NewScanner(orders); err == nil; {
		fmt.Println("done")
		if !lines.Scan() {
			return
		}
		verb, argument, _ := strings.Cut(lines.Text(), " ")
		switch verb {
		case "take":
			for n, _ := strconv.Atoi(argument); n > 0 && err == nil; n-- {
				_, err = unix.Write(memory, chunk)
			}
		case "free":
			err = unix.Ftruncate(memory, 0)
		case "cache":
			err = fillCache(argument)
		}
	}
	log.Fatal(err)
}

// fillCache reads a file that is one hole, so the disk does no work.
func fillCache(path string) error {
	file, err := os.Create(path)
	if err != nil {
		return err
	}
	if err := file.Truncate(400 << 20); err != nil {
		return err
	}
	_, err = io.CopyBuffer(struct{ io.Writer }{io.Discard}, struct{ io.Reader }{file}, make([]byte, 1<<20))
	return err
}

type machine struct {
	*Group
	dir     string
	cmd     *exec.Cmd
	orders  io.Writer
	answers *bufio.Scanner
}

var small = Limits{CPUs: 1, Memory: 32 << 20, Processes: 16}

func startMachine(t *testing.T, tree Tree) *machine {
	t.Helper()
	m := &machine{dir: t.TempDir(), cmd: child("machine")}
	var err error
	m.Group, err = tree.Create(m.dir, strings.ReplaceAll(t.Name(), "/", "-"), small)
	check(t, err)
	m.orders, err = m.cmd.StdinPipe()
	check(t, err)
	answers, err := m.cmd.StdoutPipe()
	check(t, err)
	m.answers = bufio.NewScanner(answers)
	check(t, m.Start(m.cmd))
	t.Cleanup(func() {
		_ = m.cmd.Process.Kill()
		_ = m.cmd.Wait()
		check(t, m.Remove(context.Background()))
	})
	m.Track(m.cmd.Process.Pid)
	m.answers.Scan()
	return m
}

func (m *machine) order(t *testing.T, order string) {
	t.Helper()
	if _, err := fmt.Fprintln(m.orders, order); err != nil || !m.answers.Scan() {
		t.Fatalf("the machine died at %q", order)
	}
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
