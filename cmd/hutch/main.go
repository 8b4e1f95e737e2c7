// Command hutch gives AI agents disposable Linux computers. It is the server
// and the command line in one program.
package main

import (
	"os"

	"github.com/hutchbox/hutch/internal/cli"
)

func main() { os.Exit(cli.Main(os.Args[1:])) }
