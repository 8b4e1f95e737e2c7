package cli

import (
	"errors"
	"fmt"
	"maps"
	"math"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/spf13/cobra"
)

// The kinds of value that flags take.

// duration is a positive time.Duration that may also be written in bare
// seconds or in days.
type duration time.Duration

func (d *duration) Set(text string) error {
	text = strings.TrimSpace(text)
	value, err := time.ParseDuration(text)
	if err != nil {
		if days, ok := strings.CutSuffix(text, "d"); ok && isNumber(days) {
			value, err = time.ParseDuration(days + "h")
			value = min(max(value, 0), math.MaxInt64/24) * 24
		} else if isNumber(text) {
			value, err = time.ParseDuration(text + "s")
		}
	}
	if err != nil || value <= 0 {
		return fmt.Errorf("%q is not a length of time above zero; write it like 90s, 5m, 2h or 7d", text)
	}
	*d = duration(value)
	return nil
}

func isNumber(text string) bool {
	_, err := strconv.ParseFloat(text, 64)
	return err == nil
}

func (d *duration) String() string {
	if *d == 0 {
		return ""
	}
	text := time.Duration(*d).String()
	for _, unit := range []string{"m0s", "h0m"} {
		if strings.HasSuffix(text, unit) {
			text = text[:len(text)-2]
		}
	}
	return text
}

func (*duration) Type() string { return "time" }

// seconds rounds d up as the API wants it, or returns nil if it is not set.
func (d *duration) seconds() *int64 {
	if *d == 0 {
		return nil
	}
	return new(int64(math.Ceil(time.Duration(*d).Seconds())))
}

// moment is a time, written as one or as how long ago it was.
type moment struct{ at *time.Time }

func (m *moment) Set(text string) error {
	text = strings.TrimSpace(text)
	for _, layout := range []string{time.RFC3339Nano, "2006-01-02T15:04:05", "2006-01-02T15:04", time.DateOnly} {
		if at, err := time.ParseInLocation(layout, strings.Replace(text, " ", "T", 1), time.Local); err == nil {
			m.at = &at
			return nil
		}
	}
	// A bare number could be a year, Unix time or seconds ago.
	var ago duration
	if isNumber(text) || ago.Set(text) != nil {
		return fmt.Errorf("%q is not a time; write it like 10m or 7d (ago), 2026-01-31 or 2026-01-31T15:04:05Z", text)
	}
	m.at = new(time.Now().Add(-time.Duration(ago)))
	return nil
}

func (*moment) String() string { return "" }
func (*moment) Type() string   { return "time" }

// pairs is a repeated KEY=VALUE flag. Commas are part of the value.
type pairs map[string]string

func (p *pairs) Set(text string) error {
	key, value, ok := strings.Cut(text, "=")
	if !ok || key == "" {
		return fmt.Errorf("%q is not KEY=VALUE", text)
	}
	if !utf8.ValidString(text) {
		return fmt.Errorf("the value of %q is not UTF-8; encode it, as with base64", key)
	}
	if *p == nil {
		*p = pairs{}
	}
	(*p)[key] = value
	return nil
}

func (p *pairs) String() string { return pairsText(*p) }
func (*pairs) Type() string     { return "pairs" }

// variables is pairs, where a bare name takes its value from the environment.
type variables struct{ pairs }

func (v *variables) Set(text string) error {
	if strings.HasPrefix(text, "=") {
		return errors.New("a variable has no name; write NAME=VALUE")
	}
	if strings.Contains(text, "=") {
		return v.pairs.Set(text)
	}
	value, ok := os.LookupEnv(text)
	if !ok {
		return fmt.Errorf("%q is not set here; export it, or write NAME=VALUE", text)
	}
	return v.pairs.Set(text + "=" + value)
}

// Names lists the variables so far.
func (v *variables) Names() []string { return slices.Collect(maps.Keys(v.pairs)) }

// choice is one of a fixed set of words.
type choice struct {
	value   *string
	options []string
}

// choiceFlag adds a flag whose default is what value holds.
func choiceFlag(cmd *cobra.Command, value *string, name, usage string, options ...string) {
	cmd.Flags().Var(choice{value, options}, name, usage)
	_ = cmd.RegisterFlagCompletionFunc(name, cobra.FixedCompletions(options, cobra.ShellCompDirectiveNoFileComp))
}

func (c choice) Set(text string) error {
	word := strings.ToLower(strings.TrimSpace(text))
	if !slices.Contains(c.options, word) {
		return fmt.Errorf("%q is not an option; choose from %s", text, strings.Join(c.options, ", "))
	}
	*c.value = word
	return nil
}

func (c choice) String() string { return *c.value }
func (c choice) Type() string   { return strings.Join(c.options, "|") }

// optional returns nil for the zero value, which leaves a parameter out.
func optional[T comparable](value T) *T {
	var zero T
	if value == zero {
		return nil
	}
	return &value
}
