package keeper

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/hutchbox/hutch/internal/runtime/gvisor/protocol"
)

// record is what the next keeper of this build needs to take a machine over.
// It lies in the machine's folder, and means nothing after a reboot, so it is
// never synced.
type record struct {
	// Place is the boot and the directory that the processes belong to. A copy
	// of a data directory must leave the original's machines alone.
	Place      string        `json:"place"`
	Spec       protocol.Spec `json:"spec"`
	Kernel     identity      `json:"kernel"`
	FileServer identity      `json:"fileServer"`
	// Started is false while the machine is half made.
	Started bool          `json:"started"`
	Frozen  bool          `json:"frozen"`
	Exit    protocol.Exit `json:"exit"`
}

const recordName = "machine.json"

func (r record) write(dir string) error {
	data, err := json.Marshal(r)
	if err != nil {
		return err
	}
	path := filepath.Join(dir, recordName)
	if err := os.WriteFile(path+".new", data, 0o600); err != nil {
		return err
	}
	return os.Rename(path+".new", path)
}

func readRecord(dir string) (r record, err error) {
	data, err := os.ReadFile(filepath.Join(dir, recordName))
	if err == nil {
		err = json.Unmarshal(data, &r)
	}
	return r, err
}

// currentPlace identifies this boot and the working directory.
func currentPlace() (string, error) {
	boot, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	if err != nil {
		return "", err
	}
	var dir unix.Stat_t
	if err := unix.Stat(".", &dir); err != nil {
		return "", os.NewSyscallError("stat", err)
	}
	return fmt.Sprintf("%s %d %d", strings.TrimSpace(string(boot)), dir.Dev, dir.Ino), nil
}
