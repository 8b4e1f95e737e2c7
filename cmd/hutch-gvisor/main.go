// Command hutch-gvisor is the gVisor tier: the keeper that holds a build's
// machines, and each machine's kernel and file server. hutch starts it.
package main

import (
	"fmt"
	"os"

	"github.com/hutchbox/hutch/internal/runtime/gvisor/fileserver"
	"github.com/hutchbox/hutch/internal/runtime/gvisor/jail"
	"github.com/hutchbox/hutch/internal/runtime/gvisor/keeper"
	"github.com/hutchbox/hutch/internal/runtime/gvisor/kernel"
)

func main() {
	var err error
	switch args := os.Args[1:]; {
	case len(args) == 1 && args[0] == "keeper":
		err = keeper.Main()
	case len(args) == 2 && args[0] == "kernel":
		err = kernel.Main()
	case len(args) == 2 && args[0] == "files":
		err = fileserver.Main()
	case len(args) == 1 && args[0] == "probe":
		err = jail.Probe()
	case len(args) == 2 && args[0] == "jail":
		if err = jail.Begin(); err == nil {
			err = jail.Enter()
		}
	default:
		fmt.Fprintln(os.Stderr, "hutch-gvisor is started by hutch: keep it beside that program, and run hutch instead")
		os.Exit(2)
	}
	if err != nil {
		fmt.Fprintf(os.Stderr, "%s: %v\n", os.Args[1], err)
		os.Exit(1)
	}
}
