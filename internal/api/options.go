package api

import (
	"errors"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/hutchbox/hutch/internal/netpolicy"
	"github.com/hutchbox/hutch/internal/sandbox"
	"github.com/hutchbox/hutch/internal/size"
)

// optionPrefix marks the metadata keys that carry what stock SDKs cannot name.
const optionPrefix = "hutch."

// options each apply a value, or say what form it must have.
var options = map[string]func(req *sandbox.CreateRequest, value string) error{
	"hutch.isolation": func(req *sandbox.CreateRequest, value string) error {
		if req.Tier = strings.ToLower(value); value == "" {
			return errors.New("name a tier, such as gvisor")
		}
		return nil
	},
	"hutch.cpus": func(req *sandbox.CreateRequest, value string) (err error) {
		req.Limits.CPUs, err = parseCount(value)
		return err
	},
	"hutch.processes": func(req *sandbox.CreateRequest, value string) (err error) {
		req.Limits.Processes, err = parseCount(value)
		return err
	},
	"hutch.memory": func(req *sandbox.CreateRequest, value string) (err error) {
		req.Limits.Memory, err = parseSize(value)
		return err
	},
	"hutch.disk": func(req *sandbox.CreateRequest, value string) (err error) {
		req.Limits.Disk, err = parseSize(value)
		return err
	},
	"hutch.idle": func(req *sandbox.CreateRequest, value string) (err error) {
		req.Lifetime.PauseWhenIdle, err = parseWait(value)
		return err
	},
	"hutch.restore": func(req *sandbox.CreateRequest, value string) error {
		if req.FilesOnly = value == "files"; !req.FilesOnly && value != "memory" {
			return errors.New("write files or memory")
		}
		return nil
	},
	"hutch.mounts": addHostMounts,
}

// applyOptions applies the options in req's metadata, where they also stay.
func applyOptions(req *sandbox.CreateRequest) error {
	for _, key := range slices.Sorted(maps.Keys(req.Metadata)) {
		// A near miss must not pass as a label: its sender thinks that it is in force.
		if !strings.HasPrefix(strings.ToLower(strings.TrimSpace(key)), optionPrefix) {
			continue
		}
		if known, err := netpolicy.ApplyOption(&req.Egress, key, req.Metadata[key]); err != nil {
			return err
		} else if known {
			continue
		}
		apply, known := options[key]
		if !known {
			keys := slices.AppendSeq(netpolicy.OptionKeys(), maps.Keys(options))
			slices.Sort(keys)
			return invalid("the metadata key %.64q is not an option; keys that begin with %q must be one of %s",
				key, optionPrefix, strings.Join(keys, ", "))
		}
		if err := apply(req, strings.TrimSpace(req.Metadata[key])); err != nil {
			return invalid("the metadata %s cannot be %.64q: %w", key, req.Metadata[key], err)
		}
	}
	return nil
}

func parseCount(value string) (int, error) {
	n, err := strconv.ParseInt(value, 10, 32)
	if err != nil || n < 1 {
		return 0, errors.New("write a whole number above 0")
	}
	return int(n), nil
}

func parseSize(value string) (int64, error) {
	n, err := size.Parse(value)
	if err != nil || n == 0 {
		return 0, errors.New("write a size such as 512MiB, 512m or 2g")
	}
	return int64(n), nil
}

func parseWait(value string) (time.Duration, error) {
	d, err := time.ParseDuration(value)
	if err != nil {
		d, err = time.ParseDuration(value + "s")
	}
	if err != nil || d < time.Second {
		return 0, errors.New("write seconds, or a time such as 90s or 5m, of at least 1s")
	}
	return d, nil
}

// addHostMounts reads HOST:GUEST[:ro|rw], with commas between.
func addHostMounts(req *sandbox.CreateRequest, value string) error {
	for entry := range strings.SplitSeq(value, ",") {
		parts := strings.Split(strings.TrimSpace(entry), ":")
		if len(parts) == 2 {
			parts = append(parts, "ro")
		}
		if len(parts) != 3 || !strings.HasPrefix(parts[0], "/") || (parts[2] != "ro" && parts[2] != "rw") {
			return errors.New("write /host/dir:/guest/dir, then :rw to allow writing, with commas between mounts")
		}
		req.Mounts = append(req.Mounts, sandbox.Mount{Host: parts[0], Path: parts[1], ReadOnly: parts[2] == "ro"})
	}
	return nil
}
