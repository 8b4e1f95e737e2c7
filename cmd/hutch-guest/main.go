// Command hutch-guest is PID 1 of every sandbox, and the probe that hutch verify
// runs there. It is not for use elsewhere.
// The daemon also runs it, as a session's user, to serve SFTP.
package main

import (
	"fmt"
	"os"

	"github.com/hutchbox/hutch/internal/guest"
	"github.com/hutchbox/hutch/internal/guest/probe"
	"github.com/hutchbox/hutch/internal/guest/sftp"
	"github.com/hutchbox/hutch/internal/guestapi"
)

func main() {
	if len(os.Args) == 2 && os.Args[1] == guestapi.SFTPArgument {
		if err := sftp.Main(); err != nil {
			fmt.Fprintln(os.Stderr, "hutch: sftp:", err)
			os.Exit(1)
		}
		return
	}
	if len(os.Args) > 1 && os.Args[1] == guestapi.ProbeCommand {
		os.Exit(probe.Main(os.Args[2:]))
	}
	if os.Getpid() != 1 {
		fmt.Fprintln(os.Stderr, "hutch-guest runs only as the first process of a sandbox; start one with hutch")
		os.Exit(2)
	}
	fmt.Fprintln(os.Stderr, "hutch-guest:", guest.Main())
	os.Exit(1)
}
