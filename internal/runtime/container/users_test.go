package container

import (
	"slices"
	"strings"
	"syscall"
	"testing"
	"testing/fstest"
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

func TestARootServerTakesNoIDsThatOthersHave(t *testing.T) {
	for _, c := range []struct{ file, text, want string }{
		{"etc/passwd", "# note\nann:x:1000:1000::/home/ann:/bin/sh\nbob:x:265536:100:::\n", ""},
		{"etc/passwd", "ann:x:201000:100::/home/ann:/bin/sh\n", "/etc/passwd gives ann"},
		{"etc/group", "staff:x:265535:\r\n", "/etc/group gives staff"},
		{"etc/subuid", "ann:134464:65536\nroot:200000:65536\n", ""},
		{"etc/subuid", "ann:165536:65536\n", "/etc/subuid gives ann"},
		{"etc/subgid", "1000:100000:999999\n", "/etc/subgid gives 1000"},
		{"proc/self/uid_map", "0 100000 65536\n", "do not exist"},
	} {
		all := &fstest.MapFile{Data: []byte("         0          0 4294967295\n")}
		host := fstest.MapFS{"proc/self/uid_map": all, "proc/self/gid_map": all}
		host[c.file] = &fstest.MapFile{Data: []byte(c.text)}
		if err := checkRange(host, 200000); (err == nil) != (c.want == "") || err != nil && !strings.Contains(err.Error(), c.want) {
			t.Errorf("%s with %q: %v", c.file, c.text, err)
		}
	}
}
