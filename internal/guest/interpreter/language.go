package interpreter

import (
	"embed"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
)

const (
	python     = "python"
	javascript = "javascript"
	rLanguage  = "r"
)

// sources turn the template's languages into kernels.
//
//go:embed kernels/*.*
var sources embed.FS

// install makes dir afresh, for root alone, with the sources in it.
func install(dir string) error {
	if err := os.RemoveAll(dir); err != nil {
		return err
	}
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	kernels, err := fs.Sub(sources, "kernels")
	if err != nil {
		return err
	}
	return os.CopyFS(dir, kernels)
}

// languageNamed returns the usual name of a language. An empty name is Python.
func languageNamed(name string) (string, error) {
	switch name = strings.ToLower(strings.TrimSpace(name)); name {
	case "":
		return python, nil
	case "js":
		return javascript, nil
	case "ts":
		return "typescript", nil
	case python, javascript, "typescript", "bash", rLanguage, "java":
		return name, nil
	}
	return "", fmt.Errorf("there is no kernel for the language %.40q; choose python, javascript, typescript, bash, r or java", name)
}

// commandLine starts a language's kernel. Python has its full path, as a PATH
// that begins with a virtual environment would lead to one without Jupyter.
func commandLine(language, dir, connectionFile string) []string {
	switch language {
	case python:
		return []string{"/usr/bin/python3", filepath.Join(dir, "hutch_python.py"), connectionFile}
	case rLanguage:
		return []string{"R", "--no-echo", "--file=" + filepath.Join(dir, "hutch_r.R"), "--args", connectionFile}
	}
	return []string{"/usr/bin/python3", "-I", filepath.Join(dir, "hutch_bridge.py"), connectionFile, language}
}

// setup is what a kernel does around one cell. hutch's own kernels find it in
// the request's metadata, which saves a round trip; R is sent it as code.
type setup struct {
	// Set and Unset change variables for good, and Once for this cell.
	Set   map[string]string `json:"set,omitempty"`
	Unset []string          `json:"unset,omitempty"`
	Once  map[string]string `json:"once,omitempty"`
	// Seed, if not zero, asks for new random numbers. A kernel whose generators
	// take more than 31 bits draws its own.
	Seed int32 `json:"seed,omitempty"`
}

// inR returns the code to run before and after the cell. Either may be empty.
func (s setup) inR() (before, after string) {
	escaper := strings.NewReplacer(`\`, `\\`, `"`, `\"`, "\r", `\r`)
	quote := func(text string) string { return `"` + escaper.Replace(text) + `"` }
	var code strings.Builder
	set := func(env map[string]string) {
		for name, value := range env {
			fmt.Fprintf(&code, "base::Sys.setenv(%s = %s)\n", quote(name), quote(value))
		}
	}
	if s.Seed != 0 {
		fmt.Fprintf(&code, "base::set.seed(%d)\n", s.Seed)
	}
	for _, name := range s.Unset {
		fmt.Fprintf(&code, "base::Sys.unsetenv(%s)\n", quote(name))
	}
	set(s.Set)
	if len(s.Once) > 0 {
		var names []string
		for name := range s.Once {
			names = append(names, quote(name))
		}
		fmt.Fprintf(&code, "base::options(hutch.saved = base::Sys.getenv(base::c(%s), unset = NA, names = TRUE))\n", strings.Join(names, ", "))
		set(s.Once)
		after = `base::local({
			saved <- getOption("hutch.saved")
			options(hutch.saved = NULL)
			Sys.unsetenv(names(saved))
			if (!all(is.na(saved))) do.call(Sys.setenv, as.list(saved[!is.na(saved)]))
		}, base::new.env(parent = base::baseenv()))`
	}
	return code.String(), after
}
