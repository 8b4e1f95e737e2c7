package hostside

import (
	"errors"
	"strings"
	"testing"
)

func TestRootNeverLendsItselfToAKeeper(t *testing.T) {
	const whole = "0 0 4294967295\n"
	borrowed := func(uid int) Account { return Account{UID: uid, GID: uid, Borrowed: true} }
	for _, c := range []struct {
		uid     int
		uidMap  string
		want    Account
		refused bool
	}{
		{uid: 0, uidMap: whole, want: borrowed(DefaultUID)},
		{uid: 1234, uidMap: whole, want: borrowed(1234)},
		{uid: -1, uidMap: whole, refused: true},
		{uid: DefaultUID, uidMap: "0 1000 1\n1 100000 65536\n", want: borrowed(DefaultUID)},
		{uid: DefaultUID, uidMap: "0 1000 1\n1 100000 1000\n", refused: true},
		{uid: DefaultUID, uidMap: "0 1000 1\n", want: Account{}},
	} {
		got, err := rootAccount(c.uid, Account{}, c.uidMap)
		if (err != nil) != c.refused || got != c.want {
			t.Errorf("uid %d in %q: got %+v, %v", c.uid, c.uidMap, got, err)
		}
	}
}

func TestDoctorNamesTheSettingThatForbidsNamespaces(t *testing.T) {
	for setting, fix := range map[string]string{
		"user.max_user_namespaces=0":                     "sysctl -w user.max_user_namespaces=",
		"user.max_net_namespaces=0":                      "sysctl -w user.max_net_namespaces=",
		"kernel.unprivileged_userns_clone=0":             "kernel.unprivileged_userns_clone=1",
		"kernel.apparmor_restrict_unprivileged_userns=1": "apparmor_parser",
		"": "seccomp",
	} {
		name, value, _ := strings.Cut(setting, "=")
		problem, got := ExplainProbe(errors.New("refused"), "hutch", func(asked string) string { return map[string]string{name: value}[asked] })
		if problem == "" || !strings.Contains(got, fix) {
			t.Errorf("with %q: %s; %s", setting, problem, got)
		}
	}
}
