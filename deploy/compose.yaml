# Runs hutch from the image that `make dist` builds, which also fills in its
# version below. docs/install.md explains each choice.
name: hutch

services:
  hutch:
    image: localhost/hutch:VERSION
    pull_policy: never
    restart: unless-stopped
    init: true
    # A stop first writes each sandbox's memory to the volume.
    stop_grace_period: 15m
    ports:
      - 127.0.0.1:7070:7070
    volumes:
      - data:/var/lib/hutch
    read_only: true
    tmpfs:
      - /tmp
    cap_drop:
      - ALL
    security_opt:
      - no-new-privileges:true
      # The default profiles refuse the user namespaces and mounts that each
      # sandbox is built from.
      - seccomp=./seccomp.json
      - apparmor=unconfined

volumes:
  data:
