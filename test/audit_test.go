package test

import (
	"bufio"
	"context"
	"encoding/json"
	"io"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/hutchbox/hutch/test/harness"
)

type auditLine struct {
	Seq                        int64
	Key, Sandbox, Kind, Action string
	Fields                     map[string]string
}

func TestAuditTellsWhatWasDoneAndByWhichKey(t *testing.T) {
	admin, _ := tenant(t, harness.Shared(t))
	s, keyID := withNewKey(t, admin, nil)
	box := s.Create(t, nil)
	const odd = "\x1b[2J\u202e\u009b"
	box.Run(t, ": '"+odd+"\n{\"seq\":1}'").OK(t)
	box.WriteFile(t, "/tmp/a", "contents")
	box.ReadFile(t, "/tmp/a")
	admin.Call(t, "DELETE", box.Path(), nil).Want(t, 204)

	route := "/hutch/v1/audit?sandboxID=" + box.ID
	reply := admin.Call(t, "GET", route, nil)
	events := decodeLines[auditLine](t, reply)
	var story []string
	for _, e := range events {
		story = append(story, e.Kind+" "+e.Action)
		if e.Key == "" || (e.Key == keyID) == (e.Action == "end" && e.Kind == "lifecycle") {
			t.Errorf("%+v names the wrong key; %s made the sandbox", e, keyID)
		}
	}
	for _, want := range []string{"lifecycle create", "command start", "file upload", "file download", "lifecycle end"} {
		if !slices.Contains(story, want) {
			t.Errorf("no %q in %q", want, story)
		}
	}
	for _, text := range []harness.Reply{reply, admin.Call(t, "GET", box.Path()+"/logs", nil).Want(t, 200, "command start")} {
		if strings.ContainsAny(string(text.Body), "\x1b\u202e\u009b") || strings.Contains(string(text.Body), "contents") {
			t.Errorf("raw guest text in %q", text.Body)
		}
	}

	last := events[len(events)-1]
	for _, filter := range []string{"tail=1", "after=" + strconv.FormatInt(last.Seq-1, 10), "kind=lifecycle&action=end", "key=" + last.Key} {
		if got := decodeLines[auditLine](t, admin.Call(t, "GET", route+"&"+filter, nil)); len(got) != 1 || got[0].Seq != last.Seq {
			t.Errorf("%s: %+v", filter, got)
		}
	}
	admin.Call(t, "GET", route+"&kind=netwrk", nil).Want(t, 400, "network")
}

func TestFollowingTheAuditLogEndsWithTheKey(t *testing.T) {
	admin, _ := tenant(t, harness.Shared(t))
	reader, keyID := withNewKey(t, admin, harness.Object{"role": "read"})
	request, err := reader.Request("GET", "/hutch/v1/audit?follow=true&tail=0", nil)
	if err != nil {
		t.Fatal(err)
	}
	ctx, cancel := context.WithTimeout(t.Context(), harness.Patience)
	defer cancel()
	response, err := reader.Client.Do(request.WithContext(ctx))
	if err != nil {
		t.Fatal(err)
	}
	defer response.Body.Close()

	admin.Call(t, "POST", "/secrets", `{"name":"a","value":"b"}`).Want(t, 201)
	stream := bufio.NewReader(response.Body)
	line, _ := stream.ReadBytes('\n')
	var first auditLine
	if err := json.Unmarshal(line, &first); err != nil || first.Kind != "secret" || first.Action != "create" {
		t.Fatalf("%q: %v", line, err)
	}
	admin.Call(t, "DELETE", "/hutch/v1/keys/"+keyID, nil).Want(t, 204)
	if _, err := io.ReadAll(stream); err == nil || ctx.Err() != nil {
		t.Errorf("the stream was not cut: %v", err)
	}
}
