package netpolicy

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/hutchbox/hutch/internal/fault"
	"github.com/hutchbox/hutch/internal/size"
)

// options are the metadata keys through which a stock SDK sets Options.
var options = map[string]func(o *Options, value string) error{
	"hutch.egress": func(o *Options, value string) (err error) {
		o.Mode, err = ParseMode(value)
		return err
	},
	"hutch.passthrough": func(o *Options, value string) error {
		o.Passthrough = splitList(value)
		return nil
	},
	"hutch.secrets": func(o *Options, value string) error {
		for _, entry := range splitList(value) {
			credential, err := ParseCredential(entry)
			if err != nil {
				return err
			}
			o.Credentials = append(o.Credentials, credential)
		}
		return nil
	},
	"hutch.max-requests": func(o *Options, value string) (err error) {
		o.Budget.Requests, err = parseCount(value)
		return err
	},
	"hutch.max-secret-uses": func(o *Options, value string) (err error) {
		o.Budget.SecretUses, err = parseCount(value)
		return err
	},
	"hutch.max-bytes-sent": func(o *Options, value string) error {
		bytes, err := size.Parse(value)
		if err == nil && bytes <= 0 {
			err = errors.New("give a size above zero, such as 100MiB")
		}
		o.Budget.BytesSent = int64(bytes)
		return err
	},
}

// OptionKeys lists the metadata keys that ApplyOption knows.
func OptionKeys() []string { return slices.Sorted(maps.Keys(options)) }

// ApplyOption sets the part of spec.Options that a metadata key stands for.
// Its error is a fault.Invalid.
func ApplyOption(spec *Spec, key, value string) (known bool, err error) {
	apply, known := options[key]
	if !known {
		return false, nil
	}
	if err := apply(&spec.Options, value); err != nil {
		return true, fault.New(fault.Invalid, "%s: %w", key, err)
	}
	return true, nil
}

// ParseMode reads a mode's name.
func ParseMode(text string) (Mode, error) {
	switch mode := Mode(strings.ToLower(strings.TrimSpace(text))); mode {
	case Open, Closed, Ask, Learn:
		return mode, nil
	}
	return "", fmt.Errorf("%s is not an egress mode; use open, closed, ask or learn", quote(text))
}

// ParseCredential reads "VAR[=SECRET]@HOST[ as FORM]". SECRET defaults to VAR
// in lower case, and FORM is as for Credential.As.
func ParseCredential(text string) (Credential, error) {
	names, host, found := strings.Cut(strings.TrimSpace(text), "@")
	if !found {
		// What stands after "=" may be a value that was pasted by mistake.
		variable, _, _ := strings.Cut(names, "=")
		return Credential{}, fmt.Errorf("secret %s names no host; write VAR@HOST, such as OPENAI_API_KEY@api.openai.com", quote(variable))
	}
	variable, secret, named := strings.Cut(names, "=")
	if !named {
		secret = variable
	}
	host, as, _ := strings.Cut(host, " as ")
	c := Credential{
		Env:    strings.TrimSpace(variable),
		Secret: strings.ToLower(strings.TrimSpace(secret)),
		Host:   strings.TrimSpace(host),
		As:     strings.TrimSpace(as),
	}
	if _, err := bind(c); err != nil {
		return Credential{}, err
	}
	return c, nil
}

func parseCount(text string) (int64, error) {
	n, err := strconv.ParseInt(strings.TrimSpace(text), 10, 64)
	if err != nil || n <= 0 {
		return 0, fmt.Errorf("%s is not a whole number above zero", quote(text))
	}
	return n, nil
}

func splitList(text string) (entries []string) {
	for entry := range strings.FieldsFuncSeq(text, func(r rune) bool { return r == ',' || r == '\n' }) {
		if entry = strings.TrimSpace(entry); entry != "" {
			entries = append(entries, entry)
		}
	}
	return entries
}

// quote shows a caller's text in an error, cut short if it is long.
func quote(text string) string {
	const limit = 120
	if len(text) > limit {
		return strconv.Quote(text[:limit]) + "..."
	}
	return strconv.Quote(text)
}
