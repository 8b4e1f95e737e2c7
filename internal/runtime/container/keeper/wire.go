package keeper

import (
	"encoding/binary"
	"errors"
	"net/netip"
	"os"

	"golang.org/x/sys/unix"

	"github.com/hutchbox/hutch/internal/guestapi"
	"github.com/hutchbox/hutch/internal/runtime/container/protocol"
	"github.com/hutchbox/hutch/internal/runtime/fdconn"
)

const nic = "eth0"

// wire is a machine's only network device. The keeper holds its descriptor and
// never reads it, so while no server does, packets go nowhere.
type wire struct {
	tun, netlink int
	index        uint32
}

// newWire furnishes the calling thread's network namespace.
func newWire(device string) (*wire, error) {
	netlink, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.NETLINK_ROUTE)
	if err != nil {
		return nil, os.NewSyscallError("socket", err)
	}
	w := &wire{netlink: netlink}
	if w.tun, err = unix.Open(device, unix.O_RDWR|unix.O_CLOEXEC|unix.O_NONBLOCK, 0); err == nil {
		err = w.configure()
	}
	if err != nil {
		w.close()
		return nil, err
	}
	return w, nil
}

func (w *wire) configure() error {
	// The guest's root has no say over this namespace, so it needs these opened to all.
	if err := os.WriteFile("/proc/sys/net/ipv4/ip_unprivileged_port_start", []byte("0"), 0); err != nil {
		return err
	}
	// Neither is essential: the link drops IPv6, and refuses pings.
	_ = os.WriteFile("/proc/sys/net/ipv6/conf/default/disable_ipv6", []byte("1"), 0)
	_ = os.WriteFile("/proc/sys/net/ipv4/ping_group_range", []byte("0 0"), 0)

	control, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return os.NewSyscallError("socket", err)
	}
	defer unix.Close(control)
	ioctl := func(fd int, op uint, name string, fill func(*unix.Ifreq)) *unix.Ifreq {
		request, _ := unix.NewIfreq(name)
		if fill(request); err == nil {
			err = os.NewSyscallError("ioctl", unix.IoctlIfreq(fd, op, request))
		}
		return request
	}
	up := func(r *unix.Ifreq) { r.SetUint16(unix.IFF_UP) }
	ioctl(w.tun, unix.TUNSETIFF, nic, func(r *unix.Ifreq) { r.SetUint16(unix.IFF_TUN | unix.IFF_NO_PI) })
	ioctl(control, unix.SIOCSIFMTU, nic, func(r *unix.Ifreq) { r.SetUint32(guestapi.MTU) })
	ioctl(control, unix.SIOCSIFFLAGS, "lo", up)
	ioctl(control, unix.SIOCSIFFLAGS, nic, up)
	w.index = ioctl(control, unix.SIOCGIFINDEX, nic, func(*unix.Ifreq) {}).Uint32()
	if err != nil {
		return err
	}
	type address struct {
		unix.RtAttr
		value [4]byte
	}
	attribute := func(kind uint16, addr netip.Addr) address {
		return address{unix.RtAttr{Len: 8, Type: kind}, addr.As4()}
	}
	return errors.Join(
		w.ask(unix.RTM_NEWADDR, unix.NLM_F_CREATE,
			unix.IfAddrmsg{Family: unix.AF_INET, Prefixlen: uint8(guestapi.Subnet.Bits()), Index: w.index},
			attribute(unix.IFA_LOCAL, guestapi.GuestAddr)),
		w.ask(unix.RTM_NEWROUTE, unix.NLM_F_CREATE,
			unix.RtMsg{Family: unix.AF_INET, Table: unix.RT_TABLE_MAIN, Protocol: unix.RTPROT_BOOT, Type: unix.RTN_UNICAST},
			attribute(unix.RTA_GATEWAY, guestapi.GatewayAddr)))
}

// ask sends the kernel one routing message, made of parts of fixed size.
func (w *wire) ask(kind, flags uint16, parts ...any) error {
	var body []byte
	for _, part := range parts {
		body, _ = binary.Append(body, binary.NativeEndian, part)
	}
	message, _ := binary.Append(nil, binary.NativeEndian, unix.NlMsghdr{
		Len: uint32(unix.NLMSG_HDRLEN + len(body)), Type: kind, Flags: flags | unix.NLM_F_REQUEST | unix.NLM_F_ACK,
	})
	reply := make([]byte, 256)
	_, err := unix.Write(w.netlink, append(message, body...))
	if err == nil {
		_, err = unix.Read(w.netlink, reply)
	}
	if errno := -int32(binary.NativeEndian.Uint32(reply[unix.NLMSG_HDRLEN:])); err == nil && errno != 0 {
		err = unix.Errno(errno)
	}
	return os.NewSyscallError("netlink", err)
}

func (w *wire) lend(into fdconn.Files) error {
	fd, err := unix.FcntlInt(uintptr(w.tun), unix.F_DUPFD_CLOEXEC, 0)
	if err == nil {
		into[protocol.HostWire] = os.NewFile(uintptr(fd), "wire")
	}
	return os.NewSyscallError("dup", err)
}

// close deletes the device, which breaks the descriptors that were lent too.
func (w *wire) close() {
	if w == nil {
		return
	}
	if w.index != 0 {
		_ = w.ask(unix.RTM_DELLINK, 0, unix.IfInfomsg{Index: int32(w.index)}) // it goes with its last descriptor anyway
	}
	unix.Close(w.tun)
	unix.Close(w.netlink)
}
