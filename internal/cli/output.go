package cli

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/docker/go-units"
	"github.com/spf13/cobra"

	"github.com/hutchbox/hutch/internal/size"
	"github.com/hutchbox/hutch/internal/termtext"
)

// All that a server or a guest said reaches standard output through this file,
// which escapes it.

// withJSON gives cmd the --json flag.
func withJSON(cmd *cobra.Command) *cobra.Command {
	cmd.Flags().Bool("json", false, "print JSON")
	return cmd
}

func wantsJSON(cmd *cobra.Command) bool {
	wanted, _ := cmd.Flags().GetBool("json")
	return wanted
}

func printLine(cmd *cobra.Command, text string) error {
	_, err := fmt.Fprintln(cmd.OutOrStdout(), termtext.Escape(text))
	return err
}

func printJSON(cmd *cobra.Command, value any) error { return encodeJSON(cmd, value, "  ") }

func printJSONLine(cmd *cobra.Command, value any) error { return encodeJSON(cmd, value, "") }

func encodeJSON(cmd *cobra.Command, value any, indent string) error {
	var text bytes.Buffer
	encoder := json.NewEncoder(&text)
	encoder.SetEscapeHTML(false)
	encoder.SetIndent("", indent)
	if err := encoder.Encode(value); err != nil {
		return err
	}
	_, err := cmd.OutOrStdout().Write(termtext.JSON(text.Bytes()))
	return err
}

// printMade prints the name of something new, or all of it for --json.
func printMade(cmd *cobra.Command, name string, value any) error {
	if wantsJSON(cmd) {
		return printJSON(cmd, value)
	}
	return printLine(cmd, name)
}

// printList prints items as a table, or as an array for --json. The words of
// heading name the columns.
func printList[T any](cmd *cobra.Command, items []T, heading string, row func(T) []string) error {
	if wantsJSON(cmd) {
		return printJSON(cmd, append([]T{}, items...))
	}
	rows := [][]string{strings.Fields(heading)}
	for _, item := range items {
		cells := row(item)
		for i, cell := range cells {
			cells[i] = cmp.Or(cell, "-")
		}
		rows = append(rows, cells)
	}
	return printRows(cmd, rows)
}

func printRows(cmd *cobra.Command, rows [][]string) error {
	var text strings.Builder
	table := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	for _, row := range rows {
		for i, cell := range row {
			row[i] = termtext.Escape(cell)
		}
		fmt.Fprintln(table, strings.Join(row, "\t"))
	}
	if err := table.Flush(); err != nil {
		return err
	}
	for line := range strings.Lines(text.String()) {
		if _, err := fmt.Fprintln(cmd.OutOrStdout(), strings.TrimRight(line, " \n")); err != nil {
			return err
		}
	}
	return nil
}

// pairsText writes a map as key=value words that cannot be mistaken for others.
func pairsText(pairs map[string]string) string {
	var words []string
	for _, key := range slices.Sorted(maps.Keys(pairs)) {
		words = append(words, termtext.Field(key)+"="+termtext.Field(pairs[key]))
	}
	return strings.Join(words, " ")
}

func bytesText(n int64) string { return size.Bytes(n).String() }

// whenText says how far t is from now.
func whenText(t time.Time) string {
	switch d := time.Until(t); {
	case t.IsZero():
		return ""
	case d.Abs() < time.Second:
		return "now"
	case d > 0:
		return "in " + strings.ToLower(units.HumanDuration(d))
	default:
		return strings.ToLower(units.HumanDuration(-d)) + " ago"
	}
}

// shellQuote returns word as a POSIX shell reads it back.
func shellQuote(word string) string {
	const plain = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-./:@,"
	if word != "" && strings.Trim(word, plain) == "" {
		return word
	}
	return "'" + strings.ReplaceAll(word, "'", `'\''`) + "'"
}
