//go:build cgo

package jail

// A plain `go install` uses cgo wherever there is a C compiler, and Go then
// refuses syscall.AllThreadsSyscall. libcap's psx needs /proc, which a jail lacks.

/*
#define _GNU_SOURCE
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { WAITING = -1, POLL_MICROSECONDS = 50, MOST_POLLS = 600000 };

static long wanted[3];
static atomic_int answer;

static int make_call(void) {
	return syscall(wanted[0], wanted[1], wanted[2], 0L, 0L, 0L) == 0 ? 0 : errno;
}

static void on_signal(int signal) {
	int saved = errno;
	answer = make_call();
	errno = saved;
}

static void *own_id(void *unused) { return (void *)syscall(SYS_gettid); }

// ask has one thread make the call. It returns ESRCH if there is no such thread.
static int ask(long thread) {
	answer = WAITING;
	for (int signal = SIGRTMAX, polls = 0; answer == WAITING; signal = 0, polls++) {
		if (syscall(SYS_tgkill, 1L, thread, (long)signal) != 0) return errno;
		if (polls == MOST_POLLS) return ETIMEDOUT;
		usleep(POLL_MICROSECONDS);
	}
	return answer;
}

// ask_all relies on a new PID namespace giving out ids in order, so that a new
// thread's id bounds all others. A thread may start another before it is asked,
// so it goes on until a round finds none.
static int ask_all(void) {
	for (long next = 1, found = 1; found; next++) {
		pthread_t thread;
		void *bound;
		int err = pthread_create(&thread, NULL, own_id, NULL);
		if (err != 0 || (err = pthread_join(thread, &bound)) != 0) return err;
		for (found = 0; next < (long)bound; next++) {
			if ((err = ask(next)) != 0 && err != ESRCH) return err;
			found |= err == 0;
		}
	}
	return 0;
}

static int on_every_thread(long call, long first, long second) {
	struct sigaction ours = {.sa_handler = on_signal, .sa_flags = SA_ONSTACK | SA_RESTART}, theirs;
	if (getpid() != 1) return ENOTSUP;
	wanted[0] = call, wanted[1] = first, wanted[2] = second;
	if (sigaction(SIGRTMAX, &ours, &theirs) != 0) return errno;
	int err = ask_all();
	sigaction(SIGRTMAX, &theirs, NULL);
	return err;
}
*/
import "C"

import (
	"syscall"

	_ "gvisor.dev/gvisor/runsc/cgoextras" // what gVisor's own cgo builds need
)

// threadVariables keep glibc from registering memory that systrap's stubs unmap,
// and malloc from calls that the filter forbids: with one roomy heap, it neither
// opens a file to count the CPUs nor moves the break.
var threadVariables = []string{
	"GLIBC_TUNABLES=glibc.pthread.rseq=0:glibc.malloc.arena_max=1:glibc.malloc.top_pad=0x4000000:glibc.malloc.trim_threshold=0x10000000",
}

// onEveryThread makes a system call whose effect is per thread.
//
//go:uintptrescapes
func onEveryThread(call, first, second uintptr) syscall.Errno {
	return syscall.Errno(C.on_every_thread(C.long(call), C.long(first), C.long(second)))
}
