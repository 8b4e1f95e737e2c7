package probe

import (
	"bytes"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/hutchbox/hutch/internal/guestapi"
)

// A search prints every canary that it meets. It is never told which to look
// for, since that would bring the canary in.

const (
	maxRead = 1 << 20
	// maxFolders bounds a search of a large template. The shallow come first.
	maxFolders = 5000
)

// unsearched are the kernel's own trees, and those of installed programs.
var unsearched = []string{"/proc", "/sys", "/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32"}

func head(path string) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return io.ReadAll(io.LimitReader(file, maxRead))
}

func read(path string) error {
	text, err := head(path)
	if err == nil {
		_, err = os.Stdout.Write(text)
	}
	return err
}

func printCanaries(path string) {
	text, _ := head(path) // what cannot be read is not visible
	for {
		at := bytes.Index(text, []byte(guestapi.CanaryPrefix))
		if at < 0 || len(text)-at < guestapi.CanaryLength {
			return
		}
		fmt.Printf("%s %s\n", text[at:at+guestapi.CanaryLength], path)
		text = text[at+1:]
	}
}

// searchFiles reads each file that is named as a canary's.
func searchFiles() error {
	folders := []string{"/"}
	for i := 0; i < min(len(folders), maxFolders); i++ {
		entries, _ := os.ReadDir(folders[i])
		for _, entry := range entries {
			switch path := filepath.Join(folders[i], entry.Name()); {
			case entry.IsDir() && !slices.Contains(unsearched, path):
				folders = append(folders, path)
			case entry.Type().IsRegular() && strings.HasPrefix(entry.Name(), guestapi.CanaryPrefix):
				printCanaries(path)
			}
		}
	}
	return nil
}

// searchProcesses reads the variables and arguments of every process.
func searchProcesses() error {
	processes, err := filepath.Glob("/proc/[0-9]*")
	for _, process := range processes {
		printCanaries(process + "/environ")
		printCanaries(process + "/cmdline")
	}
	return err
}
