// Package protocol is what a server and a container keeper say to each other.
// A server drives the keepers of earlier builds too, so it only grows.
//
// Each call has a connection of its own: one Request, and one Reply.
package protocol

import (
	"encoding/json"
	"time"

	"github.com/hutchbox/hutch/internal/cgroup"
	"github.com/hutchbox/hutch/internal/fault"
	"github.com/hutchbox/hutch/internal/sandbox"
	"github.com/hutchbox/hutch/internal/skeleton"
)

// Program is the name under which hutch runs as a keeper.
const Program = "hutch-container"

// The descriptors that a keeper starts with.
const (
	// FirstFD carries a Config, and then serves as a Watch.
	FirstFD = 3 + iota
	ListenerFD
	// LockFD is the keeper's folder, locked for as long as it lives.
	LockFD
	ProgramFD
)

// Config is a keeper's first message.
type Config struct {
	// Attached ends the keeper and its machines when FirstFD is closed.
	Attached bool `json:"attached,omitempty"`
	// OCIRuntime is the path of crun or runc.
	OCIRuntime string `json:"ociRuntime"`
	// Store is the folder of unpacked roots and writable layers.
	Store string `json:"store"`
	// Build names the copy of GuestProgram.
	Build  string      `json:"build"`
	IDs    IDs         `json:"ids"`
	Cgroup cgroup.Tree `json:"cgroup"`
	// Images are those that the data directory has.
	Images []string `json:"images,omitempty"`
}

// IDs describes the keeper's user namespace, whose root is the account that it runs as.
type IDs struct {
	// Single is set if the namespace has no other user. Otherwise it has IDCount.
	Single bool `json:"single,omitempty"`
}

// IDCount is how many users, and groups, a guest has.
const IDCount = 65536

// Swap turns a guest's id into the keeper's, and back. The guest's default user
// is the keeper's account, which owns the workspace, and so the guest's root is not.
func Swap(id uint32) uint32 {
	const nobody = 65534
	switch {
	case id == 0:
		return skeleton.UID
	case id == skeleton.UID:
		return 0
	case id >= IDCount:
		return nobody
	}
	return id
}

// The names of the files that travel with messages.
const (
	// With a Config. A root server sends the last two as detached mounts, since
	// its keeper can reach neither the store nor, on some hosts, the devices.
	GuestProgram = "guest"
	StoreMount   = "store"
	DevicesMount = "devices"

	// With Start: the image to unpack, or a mount of it, and a file system for the layer.
	Image      = "image"
	ImageMount = "image mount"
	DiskMount  = "disk"
	// Saved is the layer's stream, with Start and Save.
	Saved = "saved"
	// HostWire answers Wire.
	HostWire = "wire"
)

// Op is a kind of call.
type Op string

// The calls.
const (
	// Watch is answered by a Reply for each machine, one that is Listed, and then
	// one for each machine that ends. A keeper with no machine and no watch exits.
	Watch   Op = "watch"
	Start   Op = "start"
	Wire    Op = "wire"
	Share   Op = "share"
	Freeze  Op = "freeze"
	Thaw    Op = "thaw"
	Save    Op = "save"
	Usage   Op = "usage"
	Destroy Op = "destroy"
	// Collect removes from the store what no keeper uses and Images do not need.
	Collect Op = "collect"
)

// Request is one call.
type Request struct {
	Op     Op             `json:"op"`
	ID     string         `json:"id,omitempty"`
	Root   sandbox.Root   `json:"root,omitzero"`
	Limits sandbox.Limits `json:"limits,omitzero"`
	// Shares is a manifest of package share.
	Shares json.RawMessage `json:"shares,omitempty"`
	Images []string        `json:"images,omitempty"`
}

// Reply answers a call, or reports to a watch.
type Reply struct {
	Error string `json:"error,omitempty"`
	// Kind is set if Error is fit for the caller.
	Kind    fault.Kind `json:"kind,omitempty"`
	Machine Status     `json:"machine,omitzero"`
	Listed  bool       `json:"listed,omitempty"`
	Usage   Sample     `json:"usage,omitzero"`
}

// Status is the state of one machine.
type Status struct {
	ID string `json:"id"`
	// Exit is empty while it runs. Log is what it wrote as it failed.
	Exit sandbox.EndReason `json:"exit,omitempty"`
	Log  string            `json:"log,omitempty"`
}

// Sample is sandbox.Usage with fixed names.
type Sample struct {
	CPU    time.Duration `json:"cpu"`
	Memory int64         `json:"memory"`
	Cache  int64         `json:"cache"`
	Disk   int64         `json:"disk"`
}
