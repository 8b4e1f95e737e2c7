// Package sharesave readies a gVisor kernel's shares for a checkpoint.
//
// gVisor saves a file that the guest deleted and still holds open, contents and
// all. It refuses the whole checkpoint if someone else deleted or replaced the
// file, which on a shared volume is routine. This package marks the second kind
// as the first. gVisor exports no way to, so it reaches for private fields by
// name; the volume tests fail if a new gVisor renames one.
package sharesave

import (
	"fmt"
	"reflect"

	"golang.org/x/sys/unix"
	"gvisor.dev/gvisor/pkg/atomicbitops"
	"gvisor.dev/gvisor/pkg/control/server"
	"gvisor.dev/gvisor/pkg/sentry/fsimpl/gofer"
	"gvisor.dev/gvisor/pkg/sentry/kernel"
	"gvisor.dev/gvisor/pkg/sentry/vfs"
	"gvisor.dev/gvisor/runsc/boot"
)

// Method is the control call to make on a paused kernel before saving its
// memory. It takes no argument. Its result is a string: empty, or a sentence
// for the sandbox's owner on why the memory must not be saved now.
const Method = "Shares.PrepareSave"

// maxKept bounds the deleted files' contents, which a save holds in memory.
const maxKept = 128 << 20

// Register adds Method to a kernel that has started. A restore drops calls that
// were registered before it.
func Register(loader *boot.Loader) {
	as[*server.Server](field(reflect.ValueOf(loader), "ctrl", "srv")).Register(&Shares{loader})
}

// Kernel returns the kernel of a loader that has started.
func Kernel(loader *boot.Loader) *kernel.Kernel {
	return as[*kernel.Kernel](field(reflect.ValueOf(loader), "k"))
}

// Shares is the receiver of Method.
type Shares struct{ loader *boot.Loader }

// PrepareSave is Method. No task runs, so it needs none of the kernel's locks.
func (s *Shares) PrepareSave(_ *struct{}, refusal *string) error {
	k := Kernel(s.loader)
	var kept uint64
	for _, fs := range k.VFS().GetFilesystems() {
		if fs.FilesystemType().Name() == gofer.Name {
			kept += markDeleted(reflect.ValueOf(fs.Impl()))
		}
		fs.DecRef(k.SupervisorContext())
	}
	if kept > maxKept {
		*refusal = fmt.Sprintf("the sandbox holds open %d MiB of files that were deleted or replaced in a volume or host mount, "+
			"and at most %d MiB of those can be saved; close them, or save without memory", kept>>20, maxKept>>20)
	}
	return nil
}

// markDeleted returns the size of the files that the save will keep.
func markDeleted(fs reflect.Value) (size uint64) {
	for at := field(fs, "syncableDentries", "head"); !at.IsNil(); at = field(at, "dentryEntry", "next") {
		if !as[*vfs.Dentry](field(at, "d", "vfsd").Addr()).IsDead() {
			continue
		}
		as[*atomicbitops.Uint32](field(at, "d", "deleted").Addr()).Store(1)
		if as[*atomicbitops.Uint32](field(at, "d", "inode", "mode").Addr()).Load()&unix.S_IFMT == unix.S_IFREG {
			size += as[*atomicbitops.Uint64](field(at, "d", "inode", "size").Addr()).Load()
		}
	}
	return size
}

// field follows a chain of field names, private or not, through any pointers.
func field(v reflect.Value, names ...string) reflect.Value {
	for _, name := range names {
		f := reflect.Indirect(v).FieldByName(name)
		v = reflect.NewAt(f.Type(), f.Addr().UnsafePointer()).Elem()
	}
	return v
}

func as[T any](v reflect.Value) T { return v.Interface().(T) }
