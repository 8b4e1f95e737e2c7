package guestapi

import (
	"syscall"
	"time"
)

// Protocol is the version of the control protocol. The protocol only grows:
// a host must keep driving every guest that an earlier release paused.
const Protocol = 1

// ReadyTimeout is how long Prepare.ReadyCommand is tried.
const ReadyTimeout = 10 * time.Minute

// Hello is the guest's answer to every control call that sets it up.
type Hello struct {
	Protocol int `json:"protocol"`
}

// Prepare is sent once after a fresh boot, before any snapshot is taken. The
// root may be pristine or hold a paused sandbox's files.
type Prepare struct {
	// CA is the gateway's PEM certificate, for every trust store.
	CA []byte `json:"ca"`
	// User, Workdir and Env are the template's defaults for commands.
	User    string            `json:"user"`
	Workdir string            `json:"workdir,omitempty"`
	Env     map[string]string `json:"env,omitempty"`
	// Memory is the bytes, and Processes the tasks, that commands may use.
	Memory    int64 `json:"memory"`
	Processes int   `json:"processes"`
	// StartCommand is left running. The call returns once ReadyCommand succeeds.
	StartCommand string `json:"startCommand,omitempty"`
	ReadyCommand string `json:"readyCommand,omitempty"`
	// Interpreter starts the code interpreter and waits for its Python kernel.
	Interpreter bool `json:"interpreter,omitempty"`
}

// Claim gives the guest its identity. It is sent whenever a guest gets a new
// link: at create, resume, fork and rollback, and after a server restart. The
// guest drops every connection that an earlier link made.
type Claim struct {
	SandboxID  string `json:"sandboxID"`
	TemplateID string `json:"templateID"`
	// Env replaces the sandbox's variables, which lie over the template's.
	Env map[string]string `json:"env,omitempty"`
	// Mounts replaces the set of mounts.
	Mounts []Mount `json:"mounts,omitempty"`
}

// Mount shows the entry Share of SharesDir at Path.
type Mount struct {
	Share string `json:"share"`
	Path  string `json:"path"`
}

// MemorySignal, sent to PID 1 by the host, says that the sandbox is past its
// memory limit. The guest kills its largest process or crowd, one for each signal.
const MemorySignal = syscall.Signal(30) // SIGPWR

// ExitCodeHeader is metadata on the error for a program that could not start.
// It holds what a shell would exit with: 127 if it is missing, otherwise 126.
const ExitCodeHeader = "Hutch-Exit-Code"
