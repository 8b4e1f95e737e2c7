package jail

import (
	"encoding/binary"
	"fmt"

	"gvisor.dev/gvisor/pkg/bpf"
	"gvisor.dev/gvisor/pkg/seccomp"

	"github.com/hutchbox/hutch/internal/runtime/gvisor/protocol"
)

// Filter is a compiled seccomp program.
//
// Compiling gVisor's filters is a large part of a start. So a process that
// compiles one sends it to the keeper, before it has met any guest, and the
// keeper offers it to the next process in the same role.
type Filter struct {
	// Key is everything that the program was compiled from, but the build.
	Key     string `json:"key"`
	Program []byte `json:"program"`
}

// Ready makes f the filter for key, unless it is, and sends it to the keeper.
func (f *Filter) Ready(keeper protocol.Conn, key string, rules func() (allow, deny seccomp.SyscallRules), opts seccomp.ProgramOptions) error {
	if f.Key == key {
		return keeper.Send(Filter{}, nil)
	}
	allow, deny := rules()
	source := seccomp.Program{
		RuleSets: []seccomp.RuleSet{{Rules: deny}, {Rules: allow, Action: seccomp.Allow}},
		Options:  opts,
	}
	instructions, _, err := source.Build()
	if err != nil {
		return fmt.Errorf("compiling the seccomp filter: %w", err)
	}
	*f = Filter{Key: key}
	for _, i := range instructions {
		f.Program = binary.LittleEndian.AppendUint16(f.Program, i.OpCode)
		f.Program = binary.LittleEndian.AppendUint32(append(f.Program, i.JumpIfTrue, i.JumpIfFalse), i.K)
	}
	return keeper.Send(f, nil)
}

// Install confines every thread to the filter. Any other call kills the process.
func (f *Filter) Install() error {
	var instructions []bpf.Instruction
	for p := f.Program; len(p) >= 8; p = p[8:] {
		instructions = append(instructions, bpf.RawInstruction(binary.LittleEndian.Uint16(p), p[2], p[3], binary.LittleEndian.Uint32(p[4:])))
	}
	if err := seccomp.SetFilter(instructions); err != nil {
		return fmt.Errorf("installing the seccomp filter: %w", err)
	}
	return nil
}
