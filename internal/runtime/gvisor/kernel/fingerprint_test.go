package kernel

import "testing"

func TestGVisorStillCachesItsFingerprintWhereWeLook(t *testing.T) {
	if Fingerprint() == 0 {
		t.Error("saving a value set no fingerprint")
	}
}
