// Package test checks hutch from outside: the real programs, real sandboxes and
// the stock SDKs. Each file covers one topic.
package test

import (
	"testing"

	"github.com/hutchbox/hutch/test/harness"
)

func TestMain(m *testing.M) { harness.Main(m.Run) }
