package workspace

import (
	"context"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
)

// secretNames match, in lower case, the untracked files and folders that are
// likely to hold credentials.
var secretNames = []string{
	".env*", "*.env", ".dev.vars", ".secrets", "secrets", "secrets.*", "*.secret", "*.secrets", "credentials", "credentials.*",
	"*.pem", "*.key", "*.p8", "*.p12", "*.pfx", "*.jks", "*.keystore", "*.ppk", "*.kdbx", "*.gpg", "*.ovpn",
	"id_rsa*", "id_dsa*", "id_ecdsa*", "id_ed25519*",
	".netrc", "_netrc", ".npmrc", ".yarnrc.yml", ".pypirc", ".pgpass", ".my.cnf", ".htpasswd", ".git-credentials", ".vault-token",
	"*.tfstate", "*.tfstate.*", "*.tfvars", "kubeconfig", "*.kubeconfig", "service-account*.json", "client_secret*.json",
	".ssh", ".aws", ".azure", ".gnupg", ".kube", ".docker",
}

// harmlessEndings mark a pattern for a secret file, or source code about one.
var harmlessEndings = []string{
	".example", ".sample", ".template", ".dist", ".pub",
	".go", ".rs", ".ts", ".tsx", ".js", ".jsx", ".java", ".kt", ".c", ".h", ".cpp", ".cs", ".md",
}

// usualSecrets are hidden in each package's folder even if they do not exist
// yet, and topSecrets at the top.
var (
	usualSecrets = []string{".env", ".env.local"}
	topSecrets   = []string{".env.development", ".env.development.local", ".env.production", ".env.production.local", ".env.test", ".envrc", ".dev.vars", ".npmrc"}
)

// packageMarks are the names by which a package's folder is known.
var packageMarks = []string{"package.json", "pyproject.toml", "requirements.txt", "go.mod", "Cargo.toml", "Gemfile", "composer.json", ".env.example"}

// maxPackages bounds the folders that are masked in advance, nearest the top first.
const maxPackages = 50

// futureSecrets are the paths to mask in case the user adds them during the run.
func (s *survey) futureSecrets() (hidden []Hidden) {
	add := func(dir Path, names []string) {
		for _, name := range names {
			p := dir.join(name)
			if _, err := os.Lstat(filepath.Join(s.root, string(p))); absent(err) && !selects(s.visibility.Show, p) {
				hidden = append(hidden, Hidden{p, Secret})
			}
		}
	}
	add(top, slices.Concat(usualSecrets, topSecrets))
	for _, dir := range s.packages {
		add(dir, usualSecrets)
	}
	return hidden
}

// notePackage remembers at if it is a package's folder.
func (s *survey) notePackage(at *place) {
	marked := func(e fs.DirEntry) bool { return slices.Contains(packageMarks, e.Name()) }
	if at.path != top && len(s.packages) < maxPackages && !at.dependency && !at.shown && at.hiddenFor == "" && slices.ContainsFunc(at.entries, marked) {
		s.packages = append(s.packages, at.path)
	}
}

// NewSecrets returns the likely secrets that the user has added since the run
// began, at paths that it did not mask.
func (w *Work) NewSecrets(ctx context.Context, visibility Visibility) (added []Path) {
	masked := map[Path]bool{}
	for _, h := range w.Hidden {
		masked[h.Path] = true
	}
	s := survey{root: w.Root(), visibility: visibility}
	_ = s.run(ctx) // what it found before it failed still counts
	for _, h := range s.hidden {
		_, fromSandbox := w.Applied[h.Path]
		if h.Why == Secret && !fromSandbox && !slices.ContainsFunc(slices.Collect(h.Path.upwards), func(p Path) bool { return masked[p] }) {
			added = append(added, h.Path)
		}
	}
	return added
}

// LikelySecret reports whether a file or folder of that name is likely to hold credentials.
func LikelySecret(name string) bool {
	name = strings.ToLower(name)
	return matchesAny(secretNames, name) && !slices.ContainsFunc(harmlessEndings, func(end string) bool { return strings.HasSuffix(name, end) })
}

// dependencyFolders are shown although they are ignored, so that the project
// runs at once. The value is how many levels are searched for secret files, which
// builds copy about.
var dependencyFolders = map[string]int{
	"node_modules": 1, "bower_components": 1, ".pnpm-store": 1, ".yarn": 1, "vendor": 1, "Pods": 1, "deps": 1,
	".venv": 1, "venv": 1, ".tox": 1, "__pycache__": 0, ".mypy_cache": 0, ".pytest_cache": 0, ".ruff_cache": 0, ".dart_tool": 1,
	"target": 2, "build": 2, "_build": 2, "dist": 2, "out": 2, "obj": 2, "bin": 2, ".build": 2, ".next": 2, ".nuxt": 2, ".svelte-kit": 2,
}

// generatedFolders count as ignored even where no ignore rule says so.
var generatedFolders = []string{"node_modules", ".venv", "__pycache__", ".mypy_cache", ".pytest_cache", ".ruff_cache"}
