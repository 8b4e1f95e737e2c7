// Package api holds the specifications of hutch's protocols.
package api

import _ "embed" // for the directive below

// OpenAPI is the text of openapi.yaml.
//
//go:embed openapi.yaml
var OpenAPI string
