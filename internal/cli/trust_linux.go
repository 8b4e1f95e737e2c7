package cli

import (
	"bufio"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/hutchbox/hutch/internal/datadir"
	"github.com/hutchbox/hutch/internal/repopolicy"
	"github.com/hutchbox/hutch/internal/termtext"
	"github.com/hutchbox/hutch/internal/workspace"
)

// findRepository returns the folder that a run from here would work on.
func findRepository(cmd *cobra.Command) (settings *serverSettings, data datadir.Dir, root string, err error) {
	settings = newServerSettings()
	if err = settings.load(cmd); err != nil {
		return nil, "", "", err
	}
	if data, err = settings.OpenData(); err != nil {
		return nil, "", "", err
	}
	if root, err = currentFolder(); err == nil {
		root, err = workspace.FindRoot(data, root)
	}
	return settings, data, root, err
}

// mayHavePolicy spares most runs a second reading of the settings.
func mayHavePolicy() bool {
	dir, err := currentFolder()
	for ; err == nil && dir != "/"; dir = filepath.Dir(dir) {
		if _, err := os.Lstat(filepath.Join(dir, repopolicy.Name)); err == nil {
			return true
		}
	}
	return false
}

// repositoryPolicy is the part of a hutch.toml that no flag carries.
type repositoryPolicy struct {
	note   string
	denied []string
	// given are the flags that the file may have set.
	given []string
}

// explain says where flags that the user did not type came from.
func (p repositoryPolicy) explain(err error) error {
	if err == nil || len(p.given) == 0 {
		return err
	}
	return fmt.Errorf("%w (%s sets %s; --no-hutch-toml runs without that file)", err, repopolicy.Name, strings.Join(p.given, ", "))
}

// obeyRepository sets cmd's flags from the repository's hutch.toml.
func obeyRepository(cmd *cobra.Command) (policy repositoryPolicy, err error) {
	if !mayHavePolicy() {
		return policy, nil
	}
	settings, data, root, err := findRepository(cmd)
	if _, none := errors.AsType[*workspace.Unsuitable](err); none {
		return policy, nil
	} else if err != nil {
		return policy, err
	}
	file, err := repopolicy.Read(data, root, cmd.Flags())
	if errors.Is(err, fs.ErrNotExist) {
		return policy, nil
	}
	var held []string
	if err == nil {
		if err := settings.sizeFromHost(); err != nil {
			return policy, err
		}
		limits := settings.Sandbox
		held, err = file.Apply(cmd.Flags(), repopolicy.Defaults{CPUs: limits.CPUs, Memory: limits.Memory, Disk: limits.Disk})
	}
	if err != nil {
		return policy, fmt.Errorf("%w (--no-hutch-toml runs without that file)", err)
	}
	if len(held) > 0 {
		state := "is not trusted"
		if file.Trust == repopolicy.Changed {
			state = "has changed since you trusted it"
		}
		policy.note = fmt.Sprintf("%s %s, so these are ignored: %s; `hutch trust` shows them", repopolicy.Name, state, strings.Join(held, ", "))
	}
	policy.denied = file.Denied()
	policy.given = slices.DeleteFunc(slices.Sorted(maps.Keys(file.Arguments)), func(name string) bool { return slices.Contains(held, name) })
	return policy, nil
}

func trustCommand() *cobra.Command {
	var yes, revoke bool
	cmd := &cobra.Command{
		Use:   "trust",
		Short: "Let this repository's hutch.toml widen what its runs may do",
		Long: `Show the flags that this repository's hutch.toml stands for, and ask whether to
trust it. Until then it can only tighten a run. Trust covers this content in this
folder, and ends with any change to the file.`,
		Example: `  hutch trust
  hutch trust --revoke`,
		Args:              arguments(0, 0),
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, _ []string) error {
			_, data, root, err := findRepository(cmd)
			if err != nil {
				return err
			}
			if revoke {
				return repopolicy.Revoke(data, root)
			}
			flags := runCommand().Flags()
			file, err := repopolicy.Read(data, root, flags)
			if errors.Is(err, fs.ErrNotExist) {
				return fmt.Errorf("%s has no %s", root, repopolicy.Name)
			} else if err != nil {
				return err
			}
			fmt.Fprintf(cmd.OutOrStdout(), "%s gives each run there:\n", termtext.Escape(file.Path))
			for _, name := range slices.Sorted(maps.Keys(file.Arguments)) {
				for _, value := range file.Arguments[name] {
					fmt.Fprintf(cmd.OutOrStdout(), "  --%s=%s\n", name, termtext.Escape(shellQuote(value)))
				}
			}
			if !yes && file.Trust != repopolicy.Trusted {
				if err := askForTrust(cmd); err != nil {
					return err
				}
			}
			if err := file.Grant(); err != nil {
				return err
			}
			notef(cmd, "it is trusted until it changes")
			return nil
		},
	}
	cmd.Flags().BoolVarP(&yes, "yes", "y", false, "do not ask")
	cmd.Flags().BoolVar(&revoke, "revoke", false, "stop trusting it")
	cmd.MarkFlagsMutuallyExclusive("yes", "revoke")
	return cmd
}

func askForTrust(cmd *cobra.Command) error {
	if !isTerminal(os.Stdin) {
		return errors.New("it is not trusted yet; if you agree to all of that, run `hutch trust --yes`")
	}
	fmt.Fprint(cmd.ErrOrStderr(), "Trust it? [y/N] ")
	answer, _ := bufio.NewReader(cmd.InOrStdin()).ReadString('\n')
	if !slices.Contains([]string{"y", "yes"}, strings.ToLower(strings.TrimSpace(answer))) {
		return errors.New("it is not trusted")
	}
	return nil
}
