package cli

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/hutchbox/hutch/internal/sandbox"
	"github.com/hutchbox/hutch/internal/skeleton"
	"github.com/hutchbox/hutch/internal/toolchain"
)

// ownPrograms is where package managers install in the sandbox, since the
// host's toolchains are read-only there.
var ownPrograms = []string{skeleton.Home + "/.local/bin", skeleton.Home + "/.cargo/bin", skeleton.Home + "/go/bin"}

// addToolchains makes the programs on this process's PATH work in the host template.
func (p *runPlan) addToolchains(command, workspaceRoot, repository string) error {
	data, err := p.options.Settings.OpenData()
	if err != nil {
		return err
	}
	home, _ := os.UserHomeDir()
	view := toolchain.Find(toolchain.Host{Home: home, Getenv: os.Getenv, Command: command, Workspace: workspaceRoot, Repository: repository, Data: string(data)})
	if len(view.Trees) > 0 && !mayMount() {
		p.note("the programs on your PATH outside /usr are left out: as root, showing them takes CAP_SYS_ADMIN")
		return nil
	}
	if view.Unreached != "" && !p.mounts(view.Unreached) {
		return fmt.Errorf("%s leads into %s, which may hold more than programs; to show it, pass --mount %s", command, view.Unreached, shellQuote(view.Unreached))
	}
	for _, tree := range view.Trees {
		if p.mounts(tree.Path) {
			continue
		}
		share := sandbox.Share{Source: tree.Source, ReadOnly: true}
		if len(tree.Hidden) > 0 {
			mask, err := toolchain.Mask(data.Path("masks"), tree.Hidden)
			if err != nil {
				return err
			}
			share.Masks = []string{mask}
		}
		p.share(tree.Path, share)
	}
	for _, dir := range slices.DeleteFunc(view.Blank, p.mounts) {
		empty, err := toolchain.Mask(data.Path("masks"), nil)
		if err != nil {
			return err
		}
		p.share(dir, sandbox.Share{Source: empty, ReadOnly: true})
	}
	if len(view.Excess) > 0 {
		p.note("your PATH leads to over %d folders, so %s and %d more are left out", toolchain.MaxTrees, view.Excess[0], len(view.Excess)-1)
	}
	for name, value := range view.Env {
		p.setEnv(name, value)
	}
	for name, text := range view.Files {
		p.addFile("~/"+name, text, 0o644)
	}
	var path []string
	for _, dir := range slices.Concat(view.Path, filepath.SplitList(skeleton.Path), ownPrograms) {
		if !slices.Contains(path, dir) && !strings.Contains(dir, ":") {
			path = append(path, dir)
		}
	}
	p.setEnv("PATH", strings.Join(path, ":"))
	if slices.ContainsFunc(view.Trees, func(t toolchain.Tree) bool { return holdsNPM(t, view.Path) }) {
		p.setEnv("NPM_CONFIG_PREFIX", skeleton.Home+"/.local")
	}
	return nil
}

func holdsNPM(tree toolchain.Tree, path []string) bool {
	return slices.ContainsFunc(path, func(dir string) bool {
		return strings.HasPrefix(dir+"/", tree.Path+"/") && unix.Access(dir+"/npm", unix.X_OK) == nil
	})
}

// mounts reports whether a --mount of the user's covers a path in the sandbox.
func (p *runPlan) mounts(path string) bool {
	return slices.ContainsFunc(strings.Split(p.request.Metadata["hutch.mounts"], ","), func(mount string) bool {
		parts := strings.Split(mount, ":")
		return len(parts) > 1 && strings.HasPrefix(path+"/", filepath.Clean(parts[1])+"/")
	})
}

// mayMount is false for the root of an ordinary container. Any other user
// mounts in a namespace of its own.
func mayMount() bool {
	var sets [2]unix.CapUserData
	return os.Geteuid() != 0 ||
		unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0]) == nil && sets[0].Effective&(1<<unix.CAP_SYS_ADMIN) != 0
}

// root is the workspace's path, or "" if there is none.
func (s space) root() string {
	if s.work == nil {
		return ""
	}
	return s.work.Root()
}
