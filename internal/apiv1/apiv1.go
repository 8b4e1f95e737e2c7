// Package apiv1 holds the control API's wire types and a client, generated from
// api/openapi.yaml. It builds on every system that has hutch's client commands.
package apiv1

import (
	"maps"
	"net/url"
	"slices"
	"strings"
)

//go:generate go run github.com/oapi-codegen/oapi-codegen/v2/cmd/oapi-codegen@v2.9.0 -config types.yaml ../../api/openapi.yaml
//go:generate go run github.com/oapi-codegen/oapi-codegen/v2/cmd/oapi-codegen@v2.9.0 -config client.yaml ../../api/openapi.yaml

// Headers that the API reads or writes.
const (
	KeyHeader       = "X-API-Key"
	NextTokenHeader = "X-Next-Token"
)

// MetadataFilter returns the value of a listing's metadata parameter that
// matches all of pairs.
func MetadataFilter(pairs map[string]string) string {
	escape := func(s string) string {
		return url.QueryEscape(strings.ReplaceAll(url.QueryEscape(s), "+", "%20"))
	}
	var parts []string
	for _, key := range slices.Sorted(maps.Keys(pairs)) {
		parts = append(parts, escape(key)+"="+escape(pairs[key]))
	}
	return strings.Join(parts, "&")
}
