package main

import (
	"fmt"
	"os"

	"github.com/hutchbox/hutch/internal/runtime/container/keeper"
	"github.com/hutchbox/hutch/internal/runtime/container/protocol"
)

// Under another name, hutch is the container tier's keeper.
func init() {
	if os.Args[0] == protocol.Program {
		fmt.Fprintln(os.Stderr, keeper.Main())
		os.Exit(1)
	}
}
