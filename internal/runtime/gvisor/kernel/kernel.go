// Package kernel runs gVisor's kernel for one machine, and drives it.
//
// It does the work of "runsc boot" for one fixed configuration. The kernel gets
// all that it uses as descriptors, so it sees no host path.
package kernel

import (
	"errors"
	"fmt"
	"os"
	"time"

	"golang.org/x/sys/unix"
	"gvisor.dev/gvisor/pkg/cpuid"
	"gvisor.dev/gvisor/pkg/fd"
	"gvisor.dev/gvisor/pkg/hostarch"
	"gvisor.dev/gvisor/pkg/log"
	"gvisor.dev/gvisor/pkg/metric"
	"gvisor.dev/gvisor/pkg/seccomp"
	"gvisor.dev/gvisor/pkg/sentry/hostmm"
	"gvisor.dev/gvisor/pkg/sentry/platform/systrap"
	"gvisor.dev/gvisor/runsc/boot"
	filterconfig "gvisor.dev/gvisor/runsc/boot/filter/config"
	"gvisor.dev/gvisor/runsc/config"
	"gvisor.dev/gvisor/runsc/starttime"

	"github.com/hutchbox/hutch/internal/runtime/gvisor/jail"
	"github.com/hutchbox/hutch/internal/runtime/gvisor/protocol"
	"github.com/hutchbox/hutch/internal/share/sharesave"
)

// Setup is the keeper's one message to a kernel, which answers with a jail.Filter.
type Setup struct {
	Spec   protocol.Spec `json:"spec"`
	Filter jail.Filter   `json:"filter"`
	// Memory says that memory will be restored too.
	Memory bool `json:"memory"`
	// Fingerprint, if set, spares the kernel from working it out.
	Fingerprint uint64 `json:"fingerprint,omitempty"`
}

// With Setup come these descriptors, and protocol's GuestImage, Layer, RootImage
// (a socket to the file server, for the host's root) and any LayerFiles.
const (
	// Control is a listening socket, for Client.
	Control = "control"
	// Shares is a socket to the file server, if the machine has one.
	Shares = "shares"
	// Console is the guest's standard error.
	Console = "console"
)

// Main runs the kernel until the guest's first process exits.
func Main() error {
	SilenceLog()
	keeper, err := jail.Keeper()
	if err != nil {
		return err
	}
	if err := hostarch.CheckHostPageSize(); err != nil {
		return err
	}
	// These read host files on first use, which seccomp would punish later.
	cpuid.Initialize()
	starttime.Get()
	_ = time.Local.String()
	var hugePages boot.HostTHP // gVisor does without them if these are unknown
	hugePages.ShmemEnabled, _ = hostmm.ReadTransparentHugepageEnum("shmem_enabled")
	hugePages.Defrag, _ = hostmm.ReadTransparentHugepageEnum("defrag")
	if err := confine(); err != nil {
		return err
	}

	var setup Setup
	files, err := keeper.Receive(&setup)
	if err != nil {
		return fmt.Errorf("waiting for the keeper: %w", err)
	}
	fingerprint.Store(setup.Fingerprint)
	if setup.Spec.Unshared {
		if files[Shares], err = serveNoShares(); err != nil {
			return err
		}
	}
	args, err := bootArgs(setup, files)
	if err != nil {
		return err
	}
	args.HostTHP = hugePages
	if err := errors.Join(readyFilter(keeper, &setup.Filter, args.ControllerFD), keeper.Close()); err != nil {
		return err
	}
	loader, err := boot.New(args)
	if err != nil {
		return err
	}
	// gVisor calls this just where it would install the filter, were that not
	// left to us: before it runs a guest or reads saved memory.
	args.Conf.DisableSeccomp = true
	loader.PreSeccompCallback = func() {
		if err := setup.Filter.Install(); err != nil {
			panic(err)
		}
	}
	if err := metric.Initialize(); err != nil {
		return err
	}
	loader.StartControlServer()
	loader.WaitForStartSignal()
	if err := loader.Run(); err != nil {
		return err
	}
	sharesave.Register(loader)
	jail.Started()
	go restWhenIdle(sharesave.Kernel(loader))
	return fmt.Errorf("hutch-guest ended: %v", loader.WaitExit())
}

func confine() error {
	if err := jail.Begin(); err != nil {
		return err
	}
	// systrap reads its own address map, and traces the processes that it makes.
	if err := jail.Show("/proc/self/maps"); err != nil {
		return err
	}
	return jail.Enter(unix.CAP_SYS_PTRACE)
}

// readyFilter prepares gVisor's own filter for a kernel with no host network,
// host files or devices.
func readyFilter(keeper protocol.Conn, filter *jail.Filter, controller int) error {
	opts := filterconfig.Options{
		Platform:       (*systrap.Systrap)(nil).SeccompInfo(),
		ControllerFD:   uint32(controller),
		CgoEnabled:     config.CgoEnabled,
		VendorSyscalls: filterconfig.HostVendorSyscalls(),
	}
	rules := func() (allow, deny seccomp.SyscallRules) { return filterconfig.Rules(opts) }
	return filter.Ready(keeper, fmt.Sprint(opts.ConfigKey(), opts.Vars()), rules, filterconfig.SeccompOptions(opts))
}

func bootArgs(setup Setup, files protocol.Files) (boot.Args, error) {
	defer files.Close()
	spec := setup.Spec
	layer, err := layerOptions(setup, files)
	if err != nil {
		return boot.Args{}, err
	}
	conf, err := gvisorConfig()
	if err != nil {
		return boot.Args{}, err
	}
	// gVisor owns the descriptors that it is given, so it gets copies.
	copyOf := func(file *os.File) int {
		copied, dupErr := unix.FcntlInt(file.Fd(), unix.F_DUPFD_CLOEXEC, 0)
		if dupErr != nil {
			err = fmt.Errorf("taking the keeper's descriptors: %w", dupErr)
		}
		return copied
	}
	// The filter names the control socket, so its number must not vary.
	controller, err := unix.FcntlInt(files[Control].Fd(), unix.F_DUPFD_CLOEXEC, controllerFD)
	args := boot.Args{
		ID:                Container,
		Spec:              ociSpec(spec),
		Conf:              conf,
		NumCPU:            spec.Limits.CPUs,
		CPUQuota:          int64(spec.Limits.CPUs) * cpuPeriod,
		CPUPeriod:         cpuPeriod,
		TotalMem:          uint64(spec.Limits.Memory),
		TotalHostMem:      uint64(spec.Limits.Memory),
		ControllerFD:      controller,
		StdioFDs:          []int{copyOf(os.Stdin), copyOf(os.Stdout), copyOf(files[Console])},
		GoferMountConfs:   mountConfs(spec, layer),
		GoferFDs:          []int{copyOf(files[protocol.RootImage]), copyOf(files[protocol.GuestImage]), copyOf(files[Shares])},
		GoferFilestoreFDs: []int{copyOf(files[protocol.Layer])},
		StartupTimer:      starttime.Timer("boot"),

		Device:           fd.New(-1),
		PinRingFD:        -1,
		CPUDMALatencyFD:  -1,
		DevGoferFD:       -1,
		ExecFD:           -1,
		ProcSelfFD:       -1,
		PodInitConfigFD:  -1,
		RootfsUpperTarFD: -1,
	}
	for _, file := range Pick(files, protocol.LayerFiles) {
		args.FSRestoreFDs = append(args.FSRestoreFDs, fd.New(copyOf(file)))
	}
	if err != nil {
		return boot.Args{}, err
	}
	hostmm.IMAWorkAroundForMemFile(uintptr(args.GoferFilestoreFDs[0]))
	return args, nil
}

// controllerFD lies above every descriptor that a kernel starts with.
const controllerFD = 128

// cpuPeriod is the scheduling period that the guest's cgroups report, in microseconds.
const cpuPeriod = 100_000

// Pick returns the named files in order, or nil unless all are there.
func Pick(files protocol.Files, names []string) []*os.File {
	var picked []*os.File
	for _, name := range names {
		if files[name] == nil {
			return nil
		}
		picked = append(picked, files[name])
	}
	return picked
}

// SilenceLog discards gVisor's own log. A guest can provoke its warnings, and
// would crowd out a crash report with them.
func SilenceLog() {
	log.SetLevel(log.Warning)
	log.SetTarget(silence{})
}

type silence struct{}

func (silence) Emit(int, log.Level, time.Time, string, ...any) {}
