package test

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/validate"
	specs "github.com/opencontainers/runtime-spec/specs-go"

	"github.com/hutchbox/hutch/test/harness"
)

// unpackImage reads the archive both as an OCI layout and as Docker's, and puts
// its files in bundle/rootfs.
func unpackImage(t *testing.T, archive, bundle string) v1.Config {
	t.Helper()
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	buildScript(t, bundle, `mkdir layout rootfs; tar -xf "$1" -C layout`, archive)
	index, err := layout.ImageIndexFromPath(bundle + "/layout")
	check(err)
	check(validate.Index(index))
	image, err := tarball.ImageFromPath(archive, nil)
	check(err)
	config, err := image.ConfigFile()
	check(err)
	manifest, err := image.Manifest()
	check(err)
	if config.Architecture != runtime.GOARCH {
		t.Fatalf("the image is for %s", config.Architecture)
	}
	buildScript(t, bundle, `tar -xpzf "layout/blobs/sha256/$1" -C rootfs`, manifest.Layers[0].Digest.Hex)
	return config.Config
}

// composeSpec is what a container engine makes of the image and compose.yaml,
// but that it shares the tests' network.
func composeSpec(t *testing.T, dist string, config v1.Config, data string) specs.Spec {
	t.Helper()
	compose, _ := os.ReadFile(dist + "/compose.yaml")
	for _, setting := range []string{
		"image: localhost/hutch:" + packedVersion + "\n", "read_only: true", "tmpfs:\n      - /tmp\n", "cap_drop:\n      - ALL\n",
		"no-new-privileges:true", "seccomp=./seccomp.json", "data:/var/lib/hutch\n",
	} {
		if !strings.Contains(string(compose), setting) {
			t.Fatalf("compose.yaml no longer has %q; change this test with it", setting)
		}
	}
	var user specs.User
	var seccomp specs.LinuxSeccomp
	profile, _ := os.ReadFile(dist + "/seccomp.json")
	if _, err := fmt.Sscanf(config.User, "%d:%d", &user.UID, &user.GID); err != nil || user.UID == 0 || json.Unmarshal(profile, &seccomp) != nil {
		t.Fatalf("the user is %q, and the profile %s", config.User, profile)
	}
	buildScript(t, data, `chown "$1" . images`, config.User)
	inert := []string{"nosuid", "noexec", "nodev"}
	return specs.Spec{
		Version: "1.0.2", Root: &specs.Root{Path: "rootfs", Readonly: true},
		Process: &specs.Process{
			User: user, Args: append(config.Entrypoint, config.Cmd...), Env: config.Env, Cwd: config.WorkingDir,
			Capabilities: &specs.LinuxCapabilities{}, NoNewPrivileges: true,
		},
		Mounts: []specs.Mount{
			{Destination: "/proc", Type: "proc", Source: "proc", Options: inert},
			{Destination: "/dev", Type: "tmpfs", Source: "tmpfs", Options: []string{"nosuid", "mode=755"}},
			{Destination: "/dev/pts", Type: "devpts", Source: "devpts", Options: []string{"newinstance", "ptmxmode=0666"}},
			{Destination: "/sys", Type: "sysfs", Source: "sysfs", Options: append(inert, "ro")},
			{Destination: "/tmp", Type: "tmpfs", Source: "tmpfs", Options: inert},
			{Destination: "/var/lib/hutch", Type: "bind", Source: data, Options: []string{"rbind"}},
		},
		Linux: &specs.Linux{
			Namespaces:    []specs.LinuxNamespace{{Type: "pid"}, {Type: "mount"}, {Type: "ipc"}, {Type: "uts"}},
			MaskedPaths:   []string{"/proc/acpi", "/proc/kcore", "/proc/keys", "/proc/timer_list", "/proc/scsi", "/sys/firmware"},
			ReadonlyPaths: []string{"/proc/bus", "/proc/fs", "/proc/irq", "/proc/sys", "/proc/sysrq-trigger"},
			Seccomp:       &seccomp,
		},
	}
}

func wantImageToServe(t *testing.T, dist string) {
	bundle := harness.Dir(t)
	config := unpackImage(t, filepath.Join(dist, packedName+".oci.tar"), bundle)
	if os.Geteuid() != 0 {
		t.Skip("the archive is sound; runc needs root to start it as the image's user")
	}
	spec, listen := composeSpec(t, dist, config, harness.NewData(t, false)), fmt.Sprintf("127.0.0.1:%d", harness.Port())
	spec.Process.Args = append(spec.Process.Args, "--listen", listen, "--pool", "0")
	text, _ := json.Marshal(spec)
	if err := os.WriteFile(bundle+"/config.json", text, 0o644); err != nil {
		t.Fatal(err)
	}

	name := "hutch-image-" + filepath.Base(bundle)
	runc := func(args ...string) harness.Cmd {
		return harness.Cmd{Args: append([]string{"runc", "--root", bundle + "/state"}, args...), Dir: bundle, Timeout: 10 * harness.Patience}
	}
	var log strings.Builder
	container := runc("run", name).Exec(t)
	container.Stdout, container.Stderr = &log, &log
	if err := container.Start(); err != nil {
		t.Fatal(err)
	}
	defer func() {
		_ = container.Process.Signal(syscall.SIGTERM)
		if err := container.Wait(); err != nil || t.Failed() {
			t.Errorf("the container ended with %v:\n%s", err, &log)
		}
		runc("delete", "--force", name).Run(t)
	}()
	hutch := func(args ...string) harness.Cmd { return runc(append([]string{"exec", name, "hutch"}, args...)...) }

	var env string
	harness.Eventually(t, func() error {
		result := hutch("env").Run(t)
		if env = result.Stdout; result.Code != 0 {
			return fmt.Errorf("hutch env: %v", result)
		}
		return nil
	})
	example := harness.Cmd{Dir: harness.Dir(t), Args: []string{
		"sh", "-c", `eval "$1" && exec "$2" "$3"`, "sh", env, harness.Root("node_modules/.bin/tsx"), harness.Root("examples/csv/main.ts"),
	}}
	if got := example.Run(t).OK(t); !strings.Contains(got, "north,960.00") {
		t.Errorf("the example printed %q", got)
	}
	if got := hutch("run", "--no-workspace", "--template", "base", "--", "python3", "-c", "print(6*7)").Run(t).OK(t); got != "42" {
		t.Errorf("hutch run printed %q", got)
	}
	hutch("doctor").Run(t).OK(t)
	// The image has no shell, curl or Python.
	wantCleanCard(t, hutch(verifyArgs("--json")...))
}
