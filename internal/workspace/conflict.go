package workspace

import (
	"context"
	"io/fs"
	"syscall"
	"time"
)

const (
	changedMeanwhile = "you changed it meanwhile"
	deletedMeanwhile = "you deleted it meanwhile"
	neverSeen        = "it was hidden, so the sandbox never saw yours"
)

// changedAt is the inode's change time, which no editor or touch can set back.
func changedAt(info fs.FileInfo) time.Time {
	return time.Unix(info.Sys().(*syscall.Stat_t).Ctim.Unix())
}

// whyConflict says what of the user's c would overwrite. Nothing was copied when
// the run began, so it goes by change times, and errs towards a conflict.
func (sc *scanner) whyConflict(ctx context.Context, n node, c Change) (string, error) {
	if applied, ok := sc.work.Applied[c.Path]; ok {
		if c.Old != applied {
			return changedMeanwhile, nil
		}
		return "", nil
	}
	since := sc.work.since(c.Path)
	switch {
	case c.Old.Kind != Nothing && sc.isHidden(c.Path):
		return neverSeen, nil
	case c.Old.Kind != Nothing && c.Old.Kind != Folder && !changedAt(n.host).Before(since):
		return changedMeanwhile, nil
	}
	for above := c.Path.dir(); ; above = above.dir() {
		info, err := lstat(sc.host, above)
		if err != nil {
			return "", err
		}
		touched := info != nil && !changedAt(info).Before(since)
		switch {
		case c.Old.Kind == Nothing && info != nil:
			if touched && sc.wasTracked(ctx, c.Path) && c.New.Kind != Folder {
				return deletedMeanwhile, nil
			}
			return "", nil
		case above == top:
			return "", nil
		case touched && changedAt(info).After(info.ModTime()):
			// Files keep their own times when their folder is moved into place.
			return "you moved or changed its folder meanwhile", nil
		}
	}
}
