package api

import (
	"io"
	"strings"

	spec "github.com/hutchbox/hutch/api"
	"github.com/hutchbox/hutch/internal/fault"
	"github.com/hutchbox/hutch/internal/requestlog"
)

// describe names the call for the log and the metrics.
func (c *call) describe() {
	entry := requestlog.From(c.ctx)
	entry.Route, entry.Sandbox, entry.Key = c.r.Pattern, c.sandboxID(), c.key.ID
}

// openAPI serves the specification, pointed at whichever address it came from.
func (s *server) openAPI(c *call) (reply, error) {
	before, rest, _ := strings.Cut(spec.OpenAPI, "\nservers: ")
	_, after, _ := strings.Cut(rest, "\n")
	c.beginStream("application/yaml")
	_, err := io.WriteString(c, before+"\nservers: [{url: /}]\n"+after)
	if err == nil {
		err = c.flush()
	}
	return reply{}, err
}

func (s *server) prometheus(c *call) (reply, error) {
	if s.Metrics == nil {
		return reply{}, fault.New(fault.NotFound, "only hutch serve keeps metrics")
	}
	c.streaming = true
	s.Metrics.ServeHTTP(c.w, c.r)
	return reply{}, nil
}
