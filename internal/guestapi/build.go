package guestapi

// The daemon's routes for building templates. Only the host calls them, each as
// a POST with a BuildCall, as JSON, in the query parameter "call".
const (
	// BuildChanges ends every process and replies with a layer: what has changed
	// since the last BuildChanges or BuildApply.
	BuildChanges = "/build/changes"
	// BuildApply takes a layer and makes its changes.
	BuildApply = "/build/apply"
	// BuildCopy takes a tar archive and puts what it holds under Source at Path.
	BuildCopy = "/build/copy"
	// BuildExport replies with an archive of what matches the pattern Source,
	// for a BuildCopy whose Source is ".".
	BuildExport = "/build/export"
	// BuildAccount makes the account User if it is missing.
	BuildAccount = "/build/account"
	// BuildWelcome gives User what it has in the base template: sudo, /code and /usr/local.
	BuildWelcome = "/build/welcome"
	// BuildWorkdir makes the directory Path and replies with its absolute name.
	BuildWorkdir = "/build/workdir"
)

// BuildCall holds the arguments of a build route.
type BuildCall struct {
	// Booted is a time, in Unix nanoseconds, before the machine started.
	Booted int64 `json:"booted,omitempty"`
	// A relative Path begins at Workdir, or else at the home of User.
	User    string `json:"user,omitempty"`
	Workdir string `json:"workdir,omitempty"`
	Path    string `json:"path,omitempty"`
	Source  string `json:"source,omitempty"`
	// Owner and Mode, if set, replace those in the archive.
	Owner string  `json:"owner,omitempty"`
	Mode  *uint32 `json:"mode,omitempty"`
}

// BuildErrorTrailer explains a reply that failed after its first byte.
const BuildErrorTrailer = "Hutch-Error"

// PAX records that mark entries of those archives.
const (
	// ListingRecord is how a layer, a tar archive, tells of removals. The entry
	// is named as a directory is, and holds every name in it, each ended by NUL.
	ListingRecord = "HUTCH.listing"
	// AloneRecord marks a file that is the whole of a copy, which may be renamed.
	AloneRecord = "HUTCH.alone"
)
