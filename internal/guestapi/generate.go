package guestapi

//go:generate sh -c "cd ../.. && npx --yes @bufbuild/buf@1.75.0 generate --template api/buf.gen.yaml"
