package guest

import (
	"errors"
	"net"
	"strconv"
	"time"

	"connectrpc.com/connect"

	"github.com/hutchbox/hutch/internal/guest/process"
	"github.com/hutchbox/hutch/internal/guestapi"
	"github.com/hutchbox/hutch/internal/guestapi/processpb"
)

// connectTimeout leaves time for a person to approve the destination.
const connectTimeout = 5 * time.Minute

func (g *Guest) startSession(request guestapi.Session) (*process.Session, error) {
	caller, err := g.defaults.Caller(request.User)
	if err != nil {
		return nil, withoutCode(err)
	}
	shell := g.defaults.Shell(caller.User)
	config := &processpb.ProcessConfig{Cmd: shell, Args: []string{"-l"}, Cwd: &request.Dir, Envs: map[string]string{"SHELL": shell}}
	for name, value := range request.Env {
		config.Envs[name] = value
	}
	switch {
	case request.SFTP:
		config.Cmd, config.Args = guestapi.Program, []string{guestapi.SFTPArgument}
	case request.Command != nil:
		config.Args = []string{"-c", string(request.Command)}
	}
	session, err := g.table.StartSession(caller, config, request.Terminal)
	return session, withoutCode(err)
}

func withoutCode(err error) error {
	if coded, ok := errors.AsType[*connect.Error](err); ok {
		return coded.Unwrap()
	}
	return err
}

// connectTo connects as any program in the sandbox would. So the gateway decides
// on whatever lies outside, and the daemon's own ports turn the connection away.
func connectTo(to guestapi.Address) (net.Conn, error) {
	dialer := net.Dialer{Timeout: connectTimeout, KeepAlive: -1}
	switch {
	case to.Socket != "":
		return dialer.Dial("unix", to.Socket)
	case to.Host == "localhost" || to.Host == "127.0.0.1":
		return dialLoopback(to.Port)
	}
	return dialer.Dial("tcp", net.JoinHostPort(to.Host, strconv.Itoa(int(to.Port))))
}
