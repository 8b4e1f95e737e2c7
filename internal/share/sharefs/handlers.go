package sharefs

import (
	"errors"
	"maps"
	"slices"

	"golang.org/x/sys/unix"
	"gvisor.dev/gvisor/pkg/lisafs"
)

// handlers has every message that is served.
func (s *Server) handlers() map[lisafs.MID]lisafs.RPCHandler {
	return map[lisafs.MID]lisafs.RPCHandler{
		lisafs.SetStat: setStat,
		lisafs.OpenAt:  s.openAt,

		lisafs.Mount:        lisafs.MountHandler,
		lisafs.Channel:      lisafs.ChannelHandler,
		lisafs.FStat:        lisafs.FStatHandler,
		lisafs.FStatFS:      lisafs.FStatFSHandler,
		lisafs.Walk:         lisafs.WalkHandler,
		lisafs.WalkStat:     lisafs.WalkStatHandler,
		lisafs.OpenCreateAt: lisafs.OpenCreateAtHandler,
		lisafs.Close:        lisafs.CloseHandler,
		lisafs.FSync:        lisafs.FSyncHandler,
		lisafs.PRead:        lisafs.PReadHandler,
		lisafs.PWrite:       lisafs.PWriteHandler,
		lisafs.FAllocate:    lisafs.FAllocateHandler,
		lisafs.Getdents64:   lisafs.Getdents64Handler,
		lisafs.MkdirAt:      lisafs.MkdirAtHandler,
		lisafs.MknodAt:      lisafs.MknodAtHandler,
		lisafs.SymlinkAt:    lisafs.SymlinkAtHandler,
		lisafs.ReadLinkAt:   lisafs.ReadLinkAtHandler,
		lisafs.LinkAt:       lisafs.LinkAtHandler,
		lisafs.UnlinkAt:     lisafs.UnlinkAtHandler,
		lisafs.RenameAt:     lisafs.RenameAtHandler,
		lisafs.RenameAt2:    lisafs.RenameAt2Handler,

		// These are served only to be refused, with the errors that the kernel expects.
		lisafs.FGetXattr:    lisafs.FGetXattrHandler,
		lisafs.FSetXattr:    lisafs.FSetXattrHandler,
		lisafs.FListXattr:   lisafs.FListXattrHandler,
		lisafs.FRemoveXattr: lisafs.FRemoveXattrHandler,
		lisafs.Connect:      lisafs.ConnectHandler,
		lisafs.BindAt:       lisafs.BindAtHandler,
	}
}

func (c *connection) SupportedMessages() []lisafs.MID {
	return slices.Sorted(maps.Keys(c.server.handlers()))
}

func (s *Server) handlerTable() []lisafs.RPCHandler {
	handlers := s.handlers()
	table := make([]lisafs.RPCHandler, slices.Max(slices.Collect(maps.Keys(handlers)))+1)
	for message, handler := range handlers {
		table[message] = handler
	}
	return table
}

// setStat fails the whole call if any attribute was refused. On a mount that
// others change, the kernel ignores the reply's own list of failures, so a
// refused truncate or chmod would seem to have worked.
func setStat(c *lisafs.Connection, comm lisafs.Communicator, size uint32) (uint32, error) {
	size, err := lisafs.SetStatHandler(c, comm, size)
	if err != nil {
		return 0, err
	}
	var reply lisafs.SetStatResp
	if _, ok := reply.CheckedUnmarshal(comm.PayloadBuf(size)); ok && reply.FailureMask != 0 {
		return 0, unix.Errno(reply.FailureErrNo)
	}
	return size, nil
}

// openAt lets a restore reopen a stand-in for writing. That passes for a
// directory, which the stock handler opens only for reading.
func (s *Server) openAt(c *lisafs.Connection, comm lisafs.Communicator, size uint32) (uint32, error) {
	replySize, err := lisafs.OpenAtHandler(c, comm, size)
	if !errors.Is(err, unix.EISDIR) || !s.restoring() {
		return replySize, err
	}
	var request lisafs.OpenAtReq
	if _, ok := request.CheckedUnmarshal(comm.PayloadBuf(size)); !ok {
		return 0, err
	}
	request.Flags = unix.O_RDONLY
	request.MarshalUnsafe(comm.PayloadBuf(size))
	return lisafs.OpenAtHandler(c, comm, size)
}
