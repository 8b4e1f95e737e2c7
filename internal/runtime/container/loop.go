package container

import (
	"errors"
	"fmt"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

const loopControl = "/dev/loop-control"

// attachLoop returns a block device that shows file, and goes when nothing uses it.
func attachLoop(file *os.File, flags uint32) (*os.File, error) {
	control, err := os.OpenFile(loopControl, os.O_RDWR, 0)
	if err != nil {
		return nil, err
	}
	defer control.Close()
	// The kernel names the same free device to all who ask until one has taken it.
	attaching.Lock()
	defer attaching.Unlock()
	for range 1000 {
		number, err := unix.IoctlRetInt(int(control.Fd()), unix.LOOP_CTL_GET_FREE)
		if err != nil {
			return nil, fmt.Errorf("finding a loop device: %w", err)
		}
		loop, err := os.OpenFile(fmt.Sprint("/dev/loop", number), os.O_RDWR, 0)
		if err == nil {
			config := unix.LoopConfig{Fd: uint32(file.Fd()), Size: blockSize, Info: unix.LoopInfo64{Flags: flags | unix.LO_FLAGS_AUTOCLEAR}}
			if err = unix.IoctlLoopConfigure(int(loop.Fd()), &config); err == nil {
				return loop, nil
			}
			_ = loop.Close()
		}
		if !errors.Is(err, unix.EBUSY) && !errors.Is(err, unix.ENXIO) {
			return nil, fmt.Errorf("setting up a loop device: %w", err)
		}
		time.Sleep(time.Millisecond)
	}
	return nil, errors.New("other programs keep taking the free loop device")
}

var attaching sync.Mutex
