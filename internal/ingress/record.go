package ingress

import (
	"io"
	"maps"
	"mime"
	"mime/multipart"
	"net/http"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/hutchbox/hutch/internal/audit"
	"github.com/hutchbox/hutch/internal/guestapi/processpb"
)

// credential is what authorised a request.
type credential string

const (
	byAccessToken credential = "access token"
	bySignedURL   credential = "signed URL"
)

const (
	// maxRecordedParts is how many files of one upload are recorded by name.
	maxRecordedParts = 1000
	maxRecordedPath  = 4096
)

// record attributes an event to the key that created the sandbox, since
// requests to a sandbox carry its token and no key.
func (h *handler) record(x *exchange, kind audit.Kind, action string, fields map[string]string) {
	fields["credential"], fields["client"] = string(x.by), hostName(x.caller.RemoteAddr)
	maps.DeleteFunc(fields, func(_, value string) bool { return value == "" })
	h.Audit.Record(x.r.Context(), audit.Event{
		Key: x.sandbox.Key, Project: x.sandbox.Project, Sandbox: x.id, Kind: kind, Action: action, Fields: fields,
	})
}

func (h *handler) recordCommand(x *exchange, request *processpb.StartRequest) {
	process := request.GetProcess()
	user, _, _ := x.r.BasicAuth()
	secrets := []string{x.sandbox.AccessToken, x.sandbox.TrafficToken}
	secrets = slices.AppendSeq(slices.AppendSeq(secrets, maps.Values(x.sandbox.Env)), maps.Values(process.GetEnvs()))
	fields := map[string]string{
		"command": audit.MaskSecrets(commandText(process), secrets),
		"user":    user,
		"cwd":     process.GetCwd(),
		"env":     strings.Join(slices.Sorted(maps.Keys(process.GetEnvs())), ","),
	}
	if request.GetPty() != nil {
		fields["terminal"] = "true"
	}
	h.record(x, audit.Command, "start", fields)
}

// recordExecute notes that code ran, and leaves out the code, which is a body.
func (h *handler) recordExecute(x *exchange) {
	h.record(x, audit.Command, "execute", map[string]string{})
}

var plainWord = regexp.MustCompile(`^[\w@%+=:,./-]+$`)

// commandText is the command as its caller wrote it: the script itself when the
// SDK wrapped one in a login shell, and otherwise the quoted arguments.
func commandText(process *processpb.ProcessConfig) string {
	args := process.GetArgs()
	if process.GetCmd() == "/bin/bash" && len(args) == 3 && args[0] == "-l" && args[1] == "-c" {
		return args[2]
	}
	words := append([]string{process.GetCmd()}, args...)
	for i, word := range words {
		if !plainWord.MatchString(word) {
			words[i] = "'" + strings.ReplaceAll(word, "'", `'\''`) + "'"
		}
	}
	return strings.Join(words, " ")
}

func (h *handler) recordDownload(x *exchange) {
	if x.r.Method == http.MethodGet {
		h.recordTransfer(x, "download", x.r.URL.Query().Get("path"), x.sent)
	}
}

// recordUpload counts the body's bytes, unless it was read part by part.
func (h *handler) recordUpload(x *exchange, parts func() []uploadedPart) {
	found := parts()
	if len(found) == 0 {
		h.recordTransfer(x, "upload", x.r.URL.Query().Get("path"), x.body.read.Load())
	}
	for _, part := range found {
		h.recordTransfer(x, "upload", part.path, part.size)
	}
}

func (h *handler) recordTransfer(x *exchange, action, path string, size int64) {
	fields := map[string]string{"path": path, "user": x.r.URL.Query().Get("username"), "bytes": strconv.FormatInt(size, 10)}
	if x.status != 0 {
		fields["status"] = strconv.Itoa(x.status)
	}
	if !x.whole {
		fields["interrupted"] = "true"
	}
	if x.r.URL.Path != filesPath {
		fields["archive"] = "true"
	}
	h.record(x, audit.File, action, fields)
}

type uploadedPart struct {
	path string
	size int64
}

// watchUpload reads along with an upload that names its files only in its body,
// so that the record does not rest on the guest's word. Call the result once
// the upload has ended.
func watchUpload(x *exchange) (parts func() []uploadedPart) {
	contentType, params, _ := mime.ParseMediaType(x.r.Header.Get("Content-Type"))
	if contentType != "multipart/form-data" || x.r.URL.Query().Get("path") != "" || x.r.ContentLength == 0 {
		return func() []uploadedPart { return nil }
	}
	along, sink := io.Pipe()
	x.r.Body = io.NopCloser(io.TeeReader(x.body, sink))
	found := make(chan []uploadedPart, 1)
	go func() {
		found <- readParts(multipart.NewReader(along, params["boundary"]))
		_, _ = io.Copy(io.Discard, along)
	}()
	return func() []uploadedPart {
		_ = sink.Close()
		return <-found
	}
}

func readParts(reader *multipart.Reader) (parts []uploadedPart) {
	for {
		part, err := reader.NextRawPart()
		if err != nil {
			return parts
		}
		// Part.FileName would drop the directories.
		_, params, _ := mime.ParseMediaType(part.Header.Get("Content-Disposition"))
		size, _ := io.Copy(io.Discard, part)
		switch path := params["filename"]; {
		case params["name"] != "file":
		case len(parts) < maxRecordedParts:
			parts = append(parts, uploadedPart{strings.Clone(path[:min(len(path), maxRecordedPath)]), size})
		case len(parts) == maxRecordedParts:
			parts = append(parts, uploadedPart{"(further files)", size})
		default:
			parts[maxRecordedParts].size += size
		}
	}
}
