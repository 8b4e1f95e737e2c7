package template

import (
	"io/fs"

	"github.com/hutchbox/hutch/internal/skeleton"
)

var chromiumRemovals = []string{
	// Keys for Google's services, and a switch that turns background requests on.
	"/etc/chromium.d/apikeys", "/etc/chromium.d/extensions",
	// Moves shared memory to /tmp, which here is on disk.
	"/etc/chromium.d/dev-shm",
}

func chromiumFiles() []skeleton.Entry {
	return []skeleton.Entry{
		{Path: "/etc/chromium.d/hutch", Mode: 0o644, Text: chromiumStart},
		{Path: "/etc/chromium/policies/managed/hutch.json", Mode: 0o644, Text: chromiumPolicies},
		// The names that programs written for E2B's desktop use.
		{Path: "/usr/bin/google-chrome", Mode: fs.ModeSymlink, Text: "chromium"},
		{Path: "/usr/share/applications/google-chrome.desktop", Mode: 0o644, Text: chromeLauncher},
	}
}

const chromeLauncher = `[Desktop Entry]
Type=Application
Name=Chromium
Exec=/usr/bin/chromium --class=Google-chrome %U
NoDisplay=true
`

// chromiumStart is read by Debian's launcher at each start.
const chromiumStart = `CHROMIUM_FLAGS="$CHROMIUM_FLAGS --no-first-run --start-maximized --password-store=basic --disable-gpu"

# No requests but those of its pages. Services that have no switch get an
# address that Chromium refuses to connect to.
CHROMIUM_FLAGS="$CHROMIUM_FLAGS --disable-background-networking --disable-component-update --disable-field-trial-config"
for service in gaia-url gcm-checkin-url apps-gallery-update-url component-updater=url-source; do
    CHROMIUM_FLAGS="$CHROMIUM_FLAGS --$service=http://127.0.0.1:1"
done

# The first three make requests too. The rest start hidden pages, at a cost in time and memory.
CHROMIUM_FLAGS="$CHROMIUM_FLAGS --disable-features=AutofillServerCommunication,MediaRouter,OptimizationHints,PreloadTopChromeWebUI,WebUIOmniboxPopup,WebUIOmniboxAimPopup"

# Chromium ignores the system's roots, so it needs its own copy of the gateway's.
if [ -r /etc/ssl/hutch-gateway.crt ] && mkdir -p "$HOME/.pki/nssdb"; then
    certutil -A -d "sql:$HOME/.pki/nssdb" -n hutch-gateway -t C,, -i /etc/ssl/hutch-gateway.crt </dev/null
fi
`

const chromiumPolicies = `{
  "BackgroundModeEnabled": false,
  "BrowserNetworkTimeQueriesEnabled": false,
  "BrowserSignin": 0,
  "ChromeVariations": 2,
  "CommandLineFlagSecurityWarningsEnabled": false,
  "ComponentUpdatesEnabled": false,
  "DnsOverHttpsMode": "off",
  "DNSInterceptionChecksEnabled": false,
  "AlternateErrorPagesEnabled": false,
  "MetricsReportingEnabled": false,
  "NetworkPredictionOptions": 2,
  "NewTabPageLocation": "about:blank",
  "PasswordManagerEnabled": false,
  "QuicAllowed": false,
  "SafeBrowsingProtectionLevel": 0,
  "SearchSuggestEnabled": false,
  "SpellcheckEnabled": false,
  "SyncDisabled": true,
  "TranslateEnabled": false
}
`
