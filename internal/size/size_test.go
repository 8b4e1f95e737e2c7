package size

import "testing"

func TestParse(t *testing.T) {
	for text, want := range map[string]Bytes{
		"512MiB": 512 * MiB, "512m": 512 * MiB, "512 MB": 512 * MiB, " 2g ": 2 * GiB, "1.5G": 1536 * MiB, "4096": 4096,
	} {
		if got, err := Parse(text); got != want || err != nil {
			t.Errorf("Parse(%q) = %d, %v; want %d", text, got, err, want)
		}
	}
	for _, text := range []string{"", "big", "-1g", "1,5g", "2x", "1e30", "NaN", "Inf"} {
		if got, err := Parse(text); err == nil {
			t.Errorf("Parse(%q) = %d", text, got)
		}
	}
}
