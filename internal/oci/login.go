package oci

import (
	"context"
	"encoding/json"
	"fmt"
	"strings"

	"github.com/google/go-containerregistry/pkg/authn"
)

// Login is a registry's credentials in E2B's forms. The zero value is anonymous.
type Login struct {
	// Type is registry, gcp or aws.
	Type     string `json:"type"`
	Username string `json:"username,omitempty"`
	Password string `json:"password,omitempty"`

	ServiceAccountJSON string `json:"serviceAccountJson,omitempty"`

	AWSAccessKeyID     string `json:"awsAccessKeyId,omitempty"`
	AWSSecretAccessKey string `json:"awsSecretAccessKey,omitempty"`
	AWSRegion          string `json:"awsRegion,omitempty"`
}

// tokenUser is how Docker's credential helpers mark a password as an identity token.
const tokenUser = "<token>"

// String keeps the secrets out of logs.
func (l Login) String() string { return fmt.Sprintf("credentials of type %q", l.Type) }

// Check returns a fault.Invalid unless l can be used.
func (l Login) Check() error {
	switch {
	case l == Login{}:
	case l.Type == "registry":
		if l.Username == "" || l.Password == "" {
			return invalid("registry credentials need a username and a password")
		}
	case l.Type == "gcp":
		if !json.Valid([]byte(l.serviceAccount())) {
			return invalid("gcp credentials need serviceAccountJson, the text of a service account's key file")
		}
	case l.Type == "aws":
		return invalid(`registry credentials of type aws are not supported: hutch does not call AWS; use type registry, with the username AWS and the password that "aws ecr get-login-password" prints`)
	default:
		return invalid("registry credentials have the type %.32q; write registry or gcp", l.Type)
	}
	return nil
}

func (l Login) serviceAccount() string { return strings.TrimPrefix(l.ServiceAccountJSON, "\ufeff") }

func (l Login) authenticator() authn.Authenticator {
	switch {
	case l == Login{}:
		return authn.Anonymous
	case l.Type == "gcp":
		return &authn.Basic{Username: "_json_key", Password: l.serviceAccount()}
	case l.Username == tokenUser:
		return authn.FromConfig(authn.AuthConfig{IdentityToken: l.Password})
	}
	return &authn.Basic{Username: l.Username, Password: l.Password}
}

// DockerLogin returns what this user's Docker or Podman configuration, or the
// credential helper that it names, holds for an image's registry.
func DockerLogin(ctx context.Context, image string) (Login, error) {
	ref, err := Parse(image)
	if err != nil || ref.remote == nil {
		return Login{}, err
	}
	return storedLogin(ctx, ref.remote.Context())
}

func storedLogin(ctx context.Context, target authn.Resource) (Login, error) {
	var config *authn.AuthConfig
	found, err := authn.Resolve(ctx, authn.DefaultKeychain, target)
	if err == nil {
		config, err = authn.Authorization(ctx, found)
	}
	switch {
	case err != nil:
		return Login{}, invalid("Docker's configuration cannot give the credentials for %s: %.300s; mend it, or point DOCKER_CONFIG at an empty directory", target.RegistryStr(), err)
	case config.IdentityToken != "":
		return Login{Type: "registry", Username: tokenUser, Password: config.IdentityToken}, nil
	case config.Username != "" && config.Password != "":
		return Login{Type: "registry", Username: config.Username, Password: config.Password}, nil
	}
	return Login{}, nil
}
