package template

import (
	"fmt"
	"io/fs"
	"slices"

	"github.com/hutchbox/hutch/internal/debian"
	"github.com/hutchbox/hutch/internal/skeleton"
)

// Desktop is the built-in that E2B's desktop SDKs ask for.
const Desktop = "desktop"

// desktopRecipe starts nothing: the SDK runs each program itself, with the
// screen size that its caller chose.
func desktopRecipe() recipe {
	t := defaults()
	t.Memory = 2 << 30
	// Commands are not children of the session, so they need to be told of it.
	t.Env["DISPLAY"], t.Env["XDG_CURRENT_DESKTOP"] = ":0", "XFCE"
	t.Env["DBUS_SESSION_BUS_ADDRESS"] = "unix:abstract=session-bus"
	// Spare each GTK program a software OpenGL driver and a wait for a screen reader.
	t.Env["GDK_GL"], t.Env["NO_AT_BRIDGE"] = "disable", "1"
	return recipe{
		Name: Desktop,
		System: debian.System{
			Suite: "trixie",
			Packages: []string{
				"bash", "sudo", "ca-certificates", "netbase", "curl", "procps", "python-is-python3",
				// What the SDK runs.
				"xvfb", "x11-utils", "x11-xserver-utils", "xdotool", "scrot", "xdg-utils", "libgtk-3-bin",
				"x11vnc", "novnc", "net-tools", "xfce4-session", "xfwm4", "xfdesktop4",
				"dbus-x11", "librsvg2-common", "xfce4-panel", "xfce4-terminal", "thunar", "mousepad",
				"chromium", "libnss3-tools",
				"fonts-dejavu-core", "fonts-liberation", "fonts-wqy-microhei", "fonts-noto-color-emoji",
			},
			Commands: []string{
				fmt.Sprintf("useradd --uid %d --user-group --groups sudo --create-home --shell /bin/bash %s", skeleton.UID, skeleton.User),
				// The font index holds its directories' times, of which an image keeps whole seconds.
				"find /usr/share/fonts /usr/local/share/fonts -type d -exec touch -d 2025-01-01 {} + && fc-cache --force --system-only",
				settleWindowManager,
			},
		},
		Remove:   append([]string{skeleton.Home + "/.bash_logout"}, chromiumRemovals...),
		Files:    slices.Concat(skeleton.Required(), skeleton.Login(), sessionFiles(), chromiumFiles()),
		Writable: []string{"/usr/local"},
		Defaults: t,
	}
}

func sessionFiles() []skeleton.Entry {
	return []skeleton.Entry{
		{Path: "/opt/noVNC", Mode: fs.ModeSymlink, Text: "/usr/share/novnc"},
		{Path: "/usr/local/bin/startxfce4", Mode: 0o755, Text: startSession},
		// A system's init makes these three.
		{Path: "/etc/machine-id", Mode: 0o444, Text: "68757463686875746368687574636800\n"},
		{Path: "/tmp/.X11-unix", Mode: fs.ModeDir | fs.ModeSticky | 0o777},
		{Path: "/tmp/.ICE-unix", Mode: fs.ModeDir | fs.ModeSticky | 0o777},
		{Path: "/etc/xdg/xfce4/helpers.rc", Mode: 0o644, Text: "WebBrowser=chromium\nTerminalEmulator=xfce4-terminal\nFileManager=thunar\n"},
		// One colour is quick to draw, and keeps screenshots small.
		{Path: "/usr/share/backgrounds/xfce/xfce-x.svg", Mode: 0o644, Text: wallpaper},
		{Path: "/etc/xdg/mimeapps.list", Mode: 0o644, Text: defaultApplications},
		{Path: "/etc/xdg/xfce4/panel/default.xml", Mode: 0o644, Text: panel},
	}
}

const startSession = `#!/bin/sh
# Starts the session's bus where every command expects it.
dbus-daemon --session --fork --address="$DBUS_SESSION_BUS_ADDRESS"
exec /usr/bin/startxfce4 "$@"
`

const wallpaper = `<svg xmlns="http://www.w3.org/2000/svg" width="16" height="16"><rect width="16" height="16" fill="#2f4858"/></svg>
`

const defaultApplications = `[Default Applications]
inode/directory=thunar.desktop
text/plain=org.xfce.mousepad.desktop
text/html=chromium.desktop
application/pdf=chromium.desktop
image/gif=chromium.desktop
image/jpeg=chromium.desktop
image/png=chromium.desktop
image/svg+xml=chromium.desktop
image/webp=chromium.desktop
x-scheme-handler/http=chromium.desktop
x-scheme-handler/https=chromium.desktop
`

// panel leaves out the stock plugins that run as processes of their own, and
// the dock, which covers windows.
const panel = `<?xml version="1.0" encoding="UTF-8"?>
<channel name="xfce4-panel" version="1.0">
  <property name="configver" type="int" value="2"/>
  <property name="panels" type="array">
    <value type="int" value="1"/>
    <property name="panel-1" type="empty">
      <property name="position" type="string" value="p=6;x=0;y=0"/>
      <property name="position-locked" type="bool" value="true"/>
      <property name="length" type="uint" value="100"/>
      <property name="size" type="uint" value="26"/>
      <property name="plugin-ids" type="array">
        <value type="int" value="1"/>
        <value type="int" value="2"/>
      </property>
    </property>
  </property>
  <property name="plugins" type="empty">
    <property name="plugin-1" type="string" value="applicationsmenu"/>
    <property name="plugin-2" type="string" value="tasklist"/>
  </property>
</channel>
`

// settleWindowManager stores all of xfwm4's defaults. Otherwise it stores them
// itself as it starts, reloading its theme and keys time after time. It also
// turns off compositing, which is slow without a GPU, and leaves one workspace,
// so that scrolling over the desktop hides no window.
const settleWindowManager = `cd /etc/xdg/xfce4/xfconf/xfce-perchannel-xml && awk -F= '
BEGIN { print "<channel name=\"xfwm4\" version=\"1.0\"><property name=\"general\" type=\"empty\">" }
$1 == "use_compositing" { $2 = "false" }
$1 == "workspace_count" { $2 = 1 }
{ type = $2 ~ /^-?[0-9]+$/ ? "int" : $2 ~ /^(true|false)$/ && $1 !~ /^title_shadow/ ? "bool" : "string" }
NF == 2 { printf "<property name=\"%s\" type=\"%s\" value=\"%s\"/>\n", $1, type, $2 }
END { print "</property></channel>" }
' /usr/share/xfwm4/defaults >xfwm4.xml`
