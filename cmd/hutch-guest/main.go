// Command hutch-guest is PID 1 of every sandbox. It is not for use elsewhere.
package main

import (
	"fmt"
	"os"

	"github.com/hutchbox/hutch/internal/guest"
)

func main() {
	if os.Getpid() != 1 {
		fmt.Fprintln(os.Stderr, "hutch-guest runs only as the first process of a sandbox; start one with hutch")
		os.Exit(2)
	}
	fmt.Fprintln(os.Stderr, "hutch-guest:", guest.Main())
	os.Exit(1)
}
