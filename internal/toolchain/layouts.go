package toolchain

// layout is how one version manager or installer arranges its folder. That
// folder is shown whole, since its shims lead to any part of it.
type layout struct {
	// folder ends the root's path, unless variable names another. The sandbox
	// gets variable too.
	folder, variable string
	// program, if set, finds the root by itself and from outside it, so the
	// root is shown whenever program is on PATH.
	program string
	// choices are the variables that select a version.
	choices []string
	// installs match the installations within the root, each of which may hold
	// credentialFiles. private matches other such files.
	installs, private []string
	// blank are folders that are shown empty, as they write to the root.
	blank []string
	// pins are the files in the home directory that select versions.
	pins []string
}

var layouts = []layout{
	{
		folder: ".pyenv", variable: "PYENV_ROOT", choices: []string{"PYENV_VERSION"},
		installs: []string{"versions/*", "versions/*/envs/*"}, blank: []string{"pyenv.d/exec"},
	},
	{folder: ".rbenv", variable: "RBENV_ROOT", choices: []string{"RBENV_VERSION"}, installs: []string{"versions/*"}, private: []string{"vars"}},
	{folder: ".nodenv", variable: "NODENV_ROOT", choices: []string{"NODENV_VERSION"}, installs: []string{"versions/*"}, private: []string{"vars"}},
	{folder: ".rustup", variable: "RUSTUP_HOME", program: "rustup", choices: []string{"RUSTUP_TOOLCHAIN"}},
	{folder: ".asdf", variable: "ASDF_DATA_DIR", installs: []string{"installs/*/*"}, pins: []string{".tool-versions"}},
	{
		folder: ".local/share/mise", variable: "MISE_DATA_DIR", program: "mise",
		installs: []string{"installs/*/*"}, pins: []string{".tool-versions", miseSettings},
	},
	{folder: ".volta", variable: "VOLTA_HOME", installs: []string{"tools/image/node/*"}, private: []string{"hooks.json", "log"}},
	{folder: ".sdkman/candidates", installs: []string{"*/*"}},
	// A project's .venv links to these, and links in the workspace are not followed.
	{folder: ".local/share/uv/python", variable: "UV_PYTHON_INSTALL_DIR", program: "uv", installs: []string{"*"}},
	{folder: ".local/share/uv/tools", installs: []string{"*"}},
	{folder: "pipx/venvs", installs: []string{"*"}},
	{folder: "nix/store"},
}

// miseSettings also holds variables, so only its tools are carried.
const miseSettings = ".config/mise/config.toml"

// installMarks are found only at the top of an installation that needs more than
// its programDirs: Node, a virtual environment, conda, a JDK, Go, Homebrew.
var installMarks = []string{"include/node", "pyvenv.cfg", "conda-meta", "lib/jvm.cfg", "pkg/tool", "Cellar"}

// programDirs are what is shown of any other folder that has a bin.
var programDirs = []string{"lib", "lib64", "libexec", "include", "share"}

// credentialFiles are where an installation keeps the logins of its package
// managers, or the data of its services.
var credentialFiles = []string{
	"etc/npmrc", "etc/gemrc", "etc/gitconfig", "pip.conf", ".condarc", "condarc", "condarc.d", "conda-meta/state", "conda-meta/history",
	"pkgs/urls", "pkgs/urls.txt", "envs/*/pip.conf", "envs/*/.condarc", "envs/*/etc/npmrc", "envs/*/conda-meta/state", "envs/*/conda-meta/history",
	"credentials", "credentials.toml", "conf/settings.xml", "conf/settings-security.xml", "var",
}

// homeVariables are carried if they name something that the sandbox sees.
var homeVariables = []string{"JAVA_HOME", "GOROOT", "VIRTUAL_ENV", "CONDA_PREFIX", "ASDF_DIR", "DOTNET_ROOT"}
