package store

import (
	"strconv"
	"strings"
)

// conditions builds a WHERE clause whose values all travel as arguments.
type conditions struct {
	terms []string
	args  []any
}

// add adds a term in which each ? stands for the next of values.
func (c *conditions) add(term string, values ...any) {
	for _, v := range values {
		c.args = append(c.args, v)
		term = strings.Replace(term, "?", "$"+strconv.Itoa(len(c.args)), 1)
	}
	c.terms = append(c.terms, term)
}

// addIf adds a term with one value, unless that is its type's zero.
func addIf[T comparable](c *conditions, term string, value T) {
	var zero T
	if value != zero {
		c.add(term, value)
	}
}

// addOneOf requires the column to hold one of values, if there are any.
func addOneOf[T ~string](c *conditions, column string, values []T) {
	if len(values) == 0 {
		return
	}
	args := make([]any, len(values))
	for i, v := range values {
		args[i] = string(v)
	}
	c.add(column+" IN (?"+strings.Repeat(", ?", len(values)-1)+")", args...)
}

func (c *conditions) where() string {
	if len(c.terms) == 0 {
		return ""
	}
	return " WHERE " + strings.Join(c.terms, " AND ")
}
