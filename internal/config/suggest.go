package config

import (
	"fmt"
	"math"
	"strings"

	"github.com/spf13/pflag"
)

// suggest ends with list, which says where to find every name.
func suggest(name string, flags *pflag.FlagSet, list string) string {
	if near, _ := nearest(name, flags); near != "" {
		return fmt.Sprintf("did you mean %q? (%s)", near, list)
	}
	return list
}

// Nearest returns the flag that name is probably a slip for, or "".
func Nearest(name string, flags *pflag.FlagSet) string {
	if near, edits := nearest(name, flags); edits <= 2 {
		return near
	}
	return ""
}

// nearest returns the visible flag that is fewest edits from name. A name with
// whole words missing or added, such as a table's, counts as two edits.
func nearest(name string, flags *pflag.FlagSet) (near string, edits int) {
	edits = math.MaxInt
	name = name[:min(len(name), 100)]
	within := func(a, b string) bool { return strings.Contains("-"+b+"-", "-"+a+"-") }
	flags.VisitAll(func(flag *pflag.Flag) {
		d := distance(name, flag.Name)
		if within(name, flag.Name) || within(flag.Name, name) {
			d = min(d, 2)
		}
		if d < edits && !flag.Hidden {
			near, edits = flag.Name, d
		}
	})
	return near, edits
}

// distance counts the insertions, deletions, changes and swaps between a and b.
func distance(a, b string) int {
	d := make([][]int, len(a)+1)
	for i := range d {
		d[i] = make([]int, len(b)+1)
		for j := range d[i] {
			switch {
			case i == 0 || j == 0:
				d[i][j] = i + j
			case a[i-1] == b[j-1]:
				d[i][j] = d[i-1][j-1]
			default:
				d[i][j] = 1 + min(d[i-1][j], d[i][j-1], d[i-1][j-1])
				if i > 1 && j > 1 && a[i-1] == b[j-2] && a[i-2] == b[j-1] {
					d[i][j] = min(d[i][j], 1+d[i-2][j-2])
				}
			}
		}
	}
	return d[len(a)][len(b)]
}

func names(flags *pflag.FlagSet) string {
	var all []string
	flags.VisitAll(func(flag *pflag.Flag) { all = append(all, flag.Name) })
	return strings.Join(all, ", ")
}
