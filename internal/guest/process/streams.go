package process

import (
	"context"
	"math"
	"os"
	"strconv"
	"sync"
	"time"

	"connectrpc.com/connect"
	"golang.org/x/sys/unix"

	"github.com/hutchbox/hutch/internal/guest/account"
	"github.com/hutchbox/hutch/internal/guest/output"
	"github.com/hutchbox/hutch/internal/guest/rpc"
	"github.com/hutchbox/hutch/internal/guestapi/processpb"
)

// streams are a command's three descriptors, and the daemon's ends of them.
type streams struct {
	terminal bool
	sources  []source
	// input is nil for a command whose standard input is the null device.
	input *input

	child [3]int
	// temporary are the descriptors to close once the child has its copies.
	temporary []int
}

type source struct {
	file   *os.File
	stream output.Stream
}

var nullDevice = sync.OnceValues(func() (int, error) {
	return unix.Open(os.DevNull, unix.O_RDWR|unix.O_CLOEXEC, 0)
})

func openStreams(user account.User, request *processpb.StartRequest) (*streams, error) {
	s := &streams{terminal: request.GetPty() != nil}
	var err error
	if s.terminal {
		err = s.openTerminal(request.GetPty())
	} else {
		err = s.openPipes(request.Stdin == nil || request.GetStdin())
	}
	if err != nil {
		s.closeChildEnds()
		s.close()
		if connect.CodeOf(err) == connect.CodeUnknown {
			err = rpc.Errorf(connect.CodeResourceExhausted, "cannot open the command's streams: %w", err)
		}
		return nil, err
	}
	// Opening /dev/stdout, or the terminal by name, checks its owner.
	if int(user.UID) != euid {
		for _, fd := range s.temporary {
			_ = unix.Fchown(fd, int(user.UID), -1)
		}
	}
	return s, nil
}

func (s *streams) openPipes(stdin bool) (err error) {
	for i, stream := range []output.Stream{output.Stdout, output.Stderr} {
		file, err := s.pipe(i+1, 1)
		if err != nil {
			return err
		}
		s.sources = append(s.sources, source{file, stream})
	}
	if !stdin {
		s.child[0], err = nullDevice()
		return err
	}
	file, err := s.pipe(0, 0)
	if err == nil {
		s.input = newInput(file)
	}
	return err
}

// pipe gives the child one end of a pipe as descriptor fd, and returns the other.
func (s *streams) pipe(fd, childEnd int) (*os.File, error) {
	var ends [2]int
	if err := unix.Pipe2(ends[:], unix.O_CLOEXEC); err != nil {
		return nil, err
	}
	s.child[fd] = ends[childEnd]
	s.temporary = append(s.temporary, ends[childEnd])
	own := ends[1-childEnd]
	if _, err := unix.FcntlInt(uintptr(own), unix.F_SETFL, unix.O_NONBLOCK); err != nil {
		_ = unix.Close(own)
		return nil, err
	}
	return os.NewFile(uintptr(own), "pipe"), nil
}

// openTerminal makes the pair itself because the pty libraries leave the master
// blocking, which would hold a thread for each terminal.
func (s *streams) openTerminal(pty *processpb.PTY) error {
	master, err := unix.Open("/dev/ptmx", unix.O_RDWR|unix.O_NOCTTY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	file := os.NewFile(uintptr(master), "terminal")
	s.sources, s.input = []source{{file, output.Terminal}}, newInput(file)
	if err := unix.IoctlSetPointerInt(master, unix.TIOCSPTLCK, 0); err != nil {
		return err
	}
	number, err := unix.IoctlGetUint32(master, unix.TIOCGPTN)
	if err != nil {
		return err
	}
	replica, err := unix.Open("/dev/pts/"+strconv.Itoa(int(number)), unix.O_RDWR|unix.O_NOCTTY|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	s.child, s.temporary = [3]int{replica, replica, replica}, []int{replica}
	if pty.GetSize() == nil {
		return s.resize(&processpb.PTY_Size{Cols: 80, Rows: 24})
	}
	return s.resize(pty.GetSize())
}

// resize sets the terminal's size, at which the kernel raises SIGWINCH.
func (s *streams) resize(size *processpb.PTY_Size) error {
	if max(size.GetCols(), size.GetRows()) > math.MaxUint16 {
		return rpc.Errorf(connect.CodeInvalidArgument, "a terminal has at most %d columns and rows", math.MaxUint16)
	}
	raw, err := s.sources[0].file.SyscallConn()
	if err != nil {
		return err
	}
	if closed := raw.Control(func(fd uintptr) {
		err = unix.IoctlSetWinsize(int(fd), unix.TIOCSWINSZ, &unix.Winsize{Col: uint16(size.GetCols()), Row: uint16(size.GetRows())})
	}); closed != nil {
		return rpc.Errorf(connect.CodeNotFound, "the terminal has closed")
	}
	return err
}

func (s *streams) childEnds() []uintptr {
	return []uintptr{uintptr(s.child[0]), uintptr(s.child[1]), uintptr(s.child[2])}
}

func (s *streams) closeChildEnds() {
	for _, fd := range s.temporary {
		_ = unix.Close(fd)
	}
	s.temporary = nil
}

func (s *streams) close() {
	for _, source := range s.sources {
		_ = source.file.Close()
	}
	s.closeInput()
}

func (s *streams) closeInput() {
	if s.input != nil {
		_ = s.input.file.Close()
	}
}

// input is the writing end of a command's standard input or terminal.
type input struct {
	file *os.File
	// turn is held for a whole write, and guards written.
	turn    chan struct{}
	written uint64
}

func newInput(file *os.File) *input { return &input{file: file, turn: make(chan struct{}, 1)} }

// write blocks until the command has room for data, or ctx ends. With an
// offset, it leaves out what an earlier attempt wrote.
func (in *input) write(ctx context.Context, data []byte, offset *uint64) error {
	select {
	case in.turn <- struct{}{}:
		defer func() { <-in.turn }()
	case <-ctx.Done():
		return ctx.Err()
	}
	if offset != nil {
		if *offset > in.written {
			return rpc.Errorf(connect.CodeOutOfRange, "offset %d is past the %d bytes of input so far", *offset, in.written)
		}
		data = data[min(in.written-*offset, uint64(len(data))):]
	}
	interrupted := make(chan struct{})
	stop := context.AfterFunc(ctx, func() {
		_ = in.file.SetWriteDeadline(time.Now())
		close(interrupted)
	})
	n, err := in.file.Write(data)
	in.written += uint64(n)
	if !stop() {
		<-interrupted
		_ = in.file.SetWriteDeadline(time.Time{})
		return ctx.Err()
	}
	if err != nil {
		return rpc.Errorf(connect.CodeInternal, "the command's input is closed")
	}
	return nil
}
