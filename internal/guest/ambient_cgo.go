//go:build cgo

package guest

/*
#include <errno.h>
#include <sys/prctl.h>

static int outcome = ENOSYS;

__attribute__((constructor)) static void clear_ambient(void) {
	outcome = prctl(PR_CAP_AMBIENT, PR_CAP_AMBIENT_CLEAR_ALL, 0L, 0L, 0L) == 0 ? 0 : errno;
}

static int cleared(void) { return outcome; }
*/
import "C"

import "syscall"

// clearAmbient reports on a call that was made before there was a second thread,
// since with cgo Go cannot make one on all of them.
func clearAmbient() syscall.Errno { return syscall.Errno(C.cleared()) }
