# Run by "go generate ./internal/guestapi", from the repository's root.
version: v2
inputs:
  - directory: api
plugins:
  - local: [go, run, google.golang.org/protobuf/cmd/protoc-gen-go@v1.36.12]
    out: .
    opt: module=github.com/hutchbox/hutch
  - local: [go, run, connectrpc.com/connect/cmd/protoc-gen-connect-go@v1.21.1]
    out: .
    opt: [module=github.com/hutchbox/hutch, package_suffix, simple]
