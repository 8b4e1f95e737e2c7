package cli

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"

	"github.com/spf13/cobra"

	"github.com/hutchbox/hutch/internal/client"
	"github.com/hutchbox/hutch/internal/termtext"
)

// Exit statuses. Commands that pass on another program's use the last three,
// as timeout(1) and the shell do.
const (
	exitFailure    = 1
	exitUsage      = 2
	exitTimedOut   = 124
	exitOwnFailure = 125
	exitSignalled  = 128
)

// passesStatus is the annotation of a command that exits as its program does.
const passesStatus = "passes-status"

// exitStatus is an error that sets the exit status and has nothing more to say.
type exitStatus int

func (s exitStatus) Error() string { return fmt.Sprintf("exit status %d", int(s)) }

// usageError is a mistake on the command line.
type usageError struct{ error }

func usagef(format string, args ...any) error { return usageError{fmt.Errorf(format, args...)} }

// report prints err as one line and returns the exit status for it.
func report(w io.Writer, cmd *cobra.Command, err error) int {
	if err == nil {
		return 0
	}
	if status, ok := errors.AsType[exitStatus](err); ok {
		return int(status)
	}
	text, status := oneLine(err), exitFailure
	if _, ok := errors.AsType[usageError](err); ok {
		status = exitUsage
		if !strings.Contains(text, "; ") {
			text += fmt.Sprintf("; see `%s --help`", cmd.CommandPath())
		}
	}
	if client.Status(err) == http.StatusUnauthorized && strings.Contains(text, "key") {
		text += " (hutch's own commands read HUTCH_API_KEY)"
	}
	if cmd.Annotations[passesStatus] != "" {
		status = exitOwnFailure
	}
	if failure, ok := errors.AsType[*client.StartError](err); ok {
		status = failure.Code
	}
	if _, ok := errors.AsType[timeoutError](err); ok {
		status = exitTimedOut
	}
	printNote(w, text)
	return status
}

// oneLine separates joined errors with semicolons. Any other line break may be
// a guest's, and is left to be escaped.
func oneLine(err error) string {
	joined, ok := err.(interface{ Unwrap() []error })
	if !ok || !strings.Contains(err.Error(), "\n") {
		return err.Error()
	}
	var parts []string
	for _, part := range joined.Unwrap() {
		parts = append(parts, oneLine(part))
	}
	return strings.Join(parts, "; ")
}

func printNote(w io.Writer, text string) {
	fmt.Fprintf(w, "hutch: %s\n", termtext.Escape(text))
}
