package template

import (
	"fmt"
	"slices"

	"github.com/hutchbox/hutch/internal/debian"
	"github.com/hutchbox/hutch/internal/skeleton"
)

// Interpreter is the built-in that E2B's code interpreter SDKs ask for.
const Interpreter = "code-interpreter-v1"

// interpreterRecipe holds the languages and libraries. hutch-guest brings the
// code that turns them into kernels, so a change to that rebuilds nothing.
func interpreterRecipe() recipe {
	t := defaults()
	t.Interpreter = true
	return recipe{
		Name: Interpreter,
		System: debian.System{
			Suite: "trixie",
			Packages: []string{
				"bash", "sudo", "ca-certificates", "netbase", "curl", "git", "jq", "socat", "iproute2", "procps", "unzip",
				"python3", "python3-pip", "python3-venv", "python-is-python3", "python3-ipykernel",
				"nodejs", "npm", "node-acorn", "esbuild",
				"r-cran-irkernel", "openjdk-21-jdk-headless",
				"libopenblas0-pthread", "python3-numpy", "python3-pandas", "python3-scipy", "python3-sympy", "python3-xarray",
				"python3-matplotlib", "python3-seaborn", "python3-plotly", "python3-nbformat", "fonts-wqy-microhei",
				"python3-pil", "python3-skimage", "python3-opencv", "python3-sklearn", "python3-nltk",
				"python3-openpyxl", "python3-docx", "python3-requests", "python3-aiohttp", "python3-bs4",
			},
			Commands: []string{
				fmt.Sprintf("useradd --uid %d --user-group --groups sudo --create-home --shell /bin/bash %s", skeleton.UID, skeleton.User),
				// Otherwise each sandbox would index the fonts for its first chart.
				"env -i HOME=/root PATH=/usr/bin python3 -c 'import matplotlib.font_manager'",
				// Only jlink reads these.
				"rm -rf /usr/lib/jvm/*/jmods",
			},
		},
		Remove: []string{skeleton.Home + "/.bash_logout", "/usr/lib/python3.13/EXTERNALLY-MANAGED"},
		Files: slices.Concat(skeleton.Required(), skeleton.Login(), []skeleton.Entry{
			{Path: "/etc/pip.conf", Mode: 0o644, Text: "[global]\nbreak-system-packages = true\nroot-user-action = ignore\ndisable-pip-version-check = true\n"},
		}),
		Writable: []string{"/usr/local"},
		Defaults: t,
	}
}
