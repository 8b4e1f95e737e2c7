package workspace

import (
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

// usualSecrets are hidden at the top even if they do not exist yet.
var usualSecrets = []string{".env", ".env.local"}

func likelySecret(name string) bool {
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
