package mcp

import (
	"slices"
	"strings"
	"testing"
)

func TestAURLStartsClosedAndOpensOnlyWhatItNames(t *testing.T) {
	bare, err := requestFrom("")
	if err != nil || bare.Metadata["hutch.egress"] != "closed" || bare.Network != nil {
		t.Errorf("with no query: %+v, %v", bare, err)
	}
	got, err := requestFrom("template=mine&allow=a.test,b.test&allow=c.test:22&secret=KEY@d.test&memory=2g&egress=ASK")
	if err != nil || got.TemplateID != "mine" || got.Metadata["hutch.memory"] != "2g" || got.Metadata["hutch.egress"] != "ask" ||
		got.Metadata["hutch.secrets"] != "KEY@d.test" || !slices.Equal(got.Network.AllowOut, []string{"a.test", "b.test", "c.test:22", "d.test"}) {
		t.Errorf("got %+v, %v", got, err)
	}
}

func TestABadURLNamesItsCause(t *testing.T) {
	for query, want := range map[string]string{
		"alow=a.test":                            `"alow" is unknown`,
		"egress=":                                "no value",
		"egress=closed&egress=open":              "twice",
		"egress=wide":                            "not an egress mode",
		"allow=a.test;egress=open":               "query must be",
		"allow=@packages":                        "only `hutch mcp --allow`",
		"secret=KEY":                             "names no host",
		"allow=" + strings.Repeat("a", maxQuery): "16 KiB",
	} {
		if _, err := requestFrom(query); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.40s: want %q, got %v", query, want, err)
		}
	}
}
