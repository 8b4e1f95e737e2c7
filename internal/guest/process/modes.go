package process

import (
	"encoding/binary"

	"golang.org/x/sys/unix"
)

// The opcodes of RFC 4254, section 8, and RFC 8160. Those left out describe a
// serial line, or mean nothing to Linux. These are arrays, not maps, so that
// they cost nothing at start-up.
var (
	// modeCharacters hold an index in Termios.Cc, plus one.
	modeCharacters = [...]uint8{
		1: unix.VINTR + 1, 2: unix.VQUIT + 1, 3: unix.VERASE + 1, 4: unix.VKILL + 1, 5: unix.VEOF + 1,
		6: unix.VEOL + 1, 7: unix.VEOL2 + 1, 8: unix.VSTART + 1, 9: unix.VSTOP + 1, 10: unix.VSUSP + 1,
		12: unix.VREPRINT + 1, 13: unix.VWERASE + 1, 14: unix.VLNEXT + 1, 18: unix.VDISCARD + 1,
	}
	modeFlags = [...]uint32{
		33: unix.ISTRIP, 34: unix.INLCR, 35: unix.IGNCR, 36: unix.ICRNL, 38: unix.IXON, 39: unix.IXANY,
		40: unix.IXOFF, 41: unix.IMAXBEL, 42: unix.IUTF8,
		50: unix.ISIG, 51: unix.ICANON, 53: unix.ECHO, 54: unix.ECHOE, 55: unix.ECHOK, 56: unix.ECHONL,
		57: unix.NOFLSH, 58: unix.TOSTOP, 59: unix.IEXTEN, 60: unix.ECHOCTL, 61: unix.ECHOKE,
		70: unix.OPOST, 72: unix.ONLCR, 73: unix.OCRNL, 74: unix.ONOCR, 75: unix.ONLRET,
	}
)

const (
	firstLocalMode  = 50
	firstOutputMode = 70
	// firstUnsizedMode and those after it have arguments of no known length.
	firstUnsizedMode = 160
	noCharacter      = 255
)

// setModes gives the terminal fd an SSH client's modes, as far as it takes them.
func setModes(fd int, modes []byte) {
	termios, err := unix.IoctlGetTermios(fd, unix.TCGETS)
	if err != nil {
		return
	}
	for ; len(modes) >= 5 && modes[0] != 0 && modes[0] < firstUnsizedMode; modes = modes[5:] {
		op, value := int(modes[0]), binary.BigEndian.Uint32(modes[1:])
		switch {
		case op < len(modeCharacters) && modeCharacters[op] != 0:
			if value == noCharacter {
				value = 0
			}
			termios.Cc[modeCharacters[op]-1] = uint8(value)
		case op < len(modeFlags):
			flags := &termios.Iflag
			if op >= firstOutputMode {
				flags = &termios.Oflag
			} else if op >= firstLocalMode {
				flags = &termios.Lflag
			}
			if *flags &^= modeFlags[op]; value != 0 {
				*flags |= modeFlags[op]
			}
		}
	}
	_ = unix.IoctlSetTermios(fd, unix.TCSETS, termios)
}
