package container

import (
	"slices"
	"syscall"
	"testing"
)

func TestSubordinateRangesAreJoinedAndCut(t *testing.T) {
	type ranges = []syscall.SysProcIDMap
	for text, want := range map[string]ranges{
		"":                                      nil,
		"bob:100000:65536\n":                    nil,
		"ann:100000:1000\n":                     nil,
		"ann:100000:40000\n1000:100000:40000\n": nil,
		"# note\r\nann:x:y\r\nann:100000:65536\r\n": {{ContainerID: 1, HostID: 100000, Size: 65535}},
		"ann:100000:1000\n1000:200000:99999":        {{ContainerID: 1, HostID: 100000, Size: 1000}, {ContainerID: 1001, HostID: 200000, Size: 64535}},
	} {
		if got := subordinate(text, []string{"1000", "ann"}); !slices.Equal(got, want) {
			t.Errorf("%q gave %v", text, got)
		}
	}
}
