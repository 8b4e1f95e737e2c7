package agent

import (
	"bytes"
	"errors"
	"io/fs"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/hutchbox/hutch/internal/workspace"
)

// Bounds on what one run copies.
const (
	maxCopiedFiles = 5000
	maxCopiedBytes = 64 << 20
	maxCopiedDepth = 16
)

// bulkyFolders are passed over in silence, wherever they are.
var bulkyFolders = []string{".git", "node_modules", ".venv", "__pycache__", ".system"}

// copyFiles copies what the profile lists, read-only.
func (b *builder) copyFiles() {
	for _, name := range append(slices.Clone(b.profile.Copy), ".config/git/ignore") {
		b.copyTree(name, b.hostPath(name), "", 0)
	}
}

// copyTree follows the links that a user makes, to a folder or to one skill in
// it. A deeper one came with a skill, and must stay within bound.
func (b *builder) copyTree(name, source, bound string, depth int) {
	source, err := filepath.EvalSymlinks(source)
	var info fs.FileInfo
	if err == nil {
		info, err = os.Stat(source)
	}
	switch {
	case errors.Is(err, fs.ErrNotExist) || slices.Contains(bulkyFolders, path.Base(name)):
		return
	case err != nil:
		b.leaveOut("unreadable", name)
		return
	case depth <= 1:
		bound = source
	case !strings.HasPrefix(source, bound+"/") && !strings.HasPrefix(source, "/nix/store/"):
		b.leaveOut("links that lead out", name)
		return
	}
	switch {
	case workspace.LikelySecret(filepath.Base(source)) && !isSkill(source):
		b.leaveOut("credentials", name)
	case depth > maxCopiedDepth || b.copiedFiles >= maxCopiedFiles || b.copiedBytes+info.Size() > maxCopiedBytes:
		b.leaveOut("over 5,000 files or 64 MiB", name)
	case info.IsDir():
		b.copiedFiles++
		entries, _ := os.ReadDir(source)
		for _, entry := range entries {
			b.copyTree(path.Join(name, entry.Name()), filepath.Join(source, entry.Name()), bound, depth+1)
		}
	default:
		content, err := readFile(source, maxCopiedBytes)
		if err != nil {
			b.leaveOut("unreadable", name)
			return
		}
		b.copiedFiles, b.copiedBytes = b.copiedFiles+1, b.copiedBytes+info.Size()
		clean := b.scrubber.file(content)
		if !bytes.Equal(clean, content) {
			b.leaveOut("credentials", "a part of "+name)
		}
		b.Files[name] = File{Content: clean, Mode: 0o444 | info.Mode()&0o111}
	}
}

func isSkill(dir string) bool {
	_, err := os.Stat(filepath.Join(dir, "SKILL.md"))
	return err == nil
}

// copySettings copies each settings file without its credentials, and sets the
// keys in edits. They stay writable, since agents save their state there.
func (b *builder) copySettings(edits ...map[string]table) error {
	documents := map[string]table{}
	always := map[string]table{}
	for _, name := range slices.Sorted(maps.Keys(b.profile.Settings)) {
		how := b.profile.Settings[name]
		if how.Set != nil {
			always[name] = how.Set
		}
		if original := b.document(name); original != nil {
			documents[name] = b.cleanCopy(name, original, how)
		}
	}
	for _, byFile := range append([]map[string]table{always}, edits...) {
		for name, set := range byFile {
			if documents[name] == nil {
				documents[name] = table{}
			}
			merge(documents[name], mapText(set, b.expand).(table))
		}
	}
	for name, document := range documents {
		content, err := encodeDocument(name, document)
		if err != nil {
			return err
		}
		b.Files[name] = File{Content: content, Mode: 0o600}
	}
	return nil
}

func (b *builder) cleanCopy(name string, original table, how Settings) table {
	kept := maps.Clone(original)
	maps.DeleteFunc(kept, func(key string, _ any) bool { return how.Keep != nil && !slices.Contains(how.Keep, key) })
	document := mapText(kept, b.rehome).(table)
	drop := slices.Clone(how.Drop)
	// What hutch reads from the file reaches the sandbox by other means, or must not.
	for _, source := range b.profile.sources() {
		if key, found := strings.CutPrefix(source, name+"#"); found {
			drop = append(drop, key)
		}
	}
	for _, key := range drop {
		holder, last := holderOf(document, key)
		delete(holder, last)
	}
	for _, key := range b.scrubber.document(document, "") {
		b.leaveOut("credentials", key+" in "+name)
	}
	return document
}

// rehome points a setting's paths to copied files, such as a hook's, at the copies.
func (b *builder) rehome(text string) string {
	for _, name := range b.profile.Copy {
		text = strings.ReplaceAll(text, b.hostPath(name), path.Join(b.host.GuestHome, name))
	}
	return text
}
