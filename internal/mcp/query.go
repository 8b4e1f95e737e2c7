package mcp

import (
	"errors"
	"fmt"
	"net/url"
	"slices"
	"strings"

	"github.com/hutchbox/hutch/internal/apiv1"
	"github.com/hutchbox/hutch/internal/netpolicy"
)

// maxQuery bounds what each session keeps of its URL.
const maxQuery = 16 << 10

// options are the parameters that become the API's option of the same name.
var options = []string{"isolation", "cpus", "memory", "disk", "egress", "max-requests", "max-secret-uses", "max-bytes-sent"}

// requestFrom reads the query of the URL that a person gave their client. Its
// names are those of the flags of hutch mcp, and it too starts closed. The API
// judges the values when the sandbox is made.
func requestFrom(rawQuery string) (apiv1.NewSandbox, error) {
	request := apiv1.NewSandbox{Metadata: map[string]string{"hutch.egress": string(netpolicy.Closed)}}
	query, err := url.ParseQuery(rawQuery)
	if err != nil || len(rawQuery) > maxQuery {
		return request, fmt.Errorf("the URL's query must be up to %d KiB, and like ?template=base&allow=example.com", maxQuery>>10)
	}
	var allow []string
	for name, values := range query {
		repeatable := name == "allow" || name == "secret" || name == "mount"
		switch {
		case !repeatable && name != "template" && !slices.Contains(options, name):
			return request, fmt.Errorf("the URL's parameter %.40q is unknown; use template, allow, secret, mount, %s", name, strings.Join(options, ", "))
		case slices.Contains(values, ""):
			return request, fmt.Errorf("the URL's parameter %s has no value", name)
		case !repeatable && len(values) > 1:
			return request, fmt.Errorf("the URL's parameter %s is given twice", name)
		case name == "template":
			request.TemplateID = values[0]
		case name == "allow":
			allow = strings.Split(strings.Join(values, ","), ",")
		case name == "secret":
			request.Metadata["hutch.secrets"] = strings.Join(values, "\n")
		case name == "mount":
			request.Metadata["hutch.mounts"] = strings.Join(values, ",")
		default:
			request.Metadata["hutch."+name] = values[0]
		}
	}
	mode, err := netpolicy.ParseMode(request.Metadata["hutch.egress"])
	if err != nil {
		return request, err
	}
	request.Metadata["hutch.egress"] = string(mode)
	if slices.Contains(allow, "@packages") {
		return request, errors.New("@packages reads one machine's settings, so only `hutch mcp --allow` takes it; in the URL, list the registries' hosts")
	}
	if _, err := netpolicy.ParseRules("allow", allow); err != nil {
		return request, err
	}
	for _, text := range query["secret"] {
		credential, err := netpolicy.ParseCredential(text)
		if err != nil {
			return request, err
		}
		allow = append(allow, credential.Host)
	}
	if len(allow) > 0 {
		request.Network = &apiv1.Network{AllowOut: allow}
	}
	return request, nil
}
