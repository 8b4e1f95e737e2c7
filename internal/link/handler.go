// Package link is the host end of a sandbox's only network wire: a user-space
// TCP/IP stack that dials into the guest and hands each outbound flow to a
// Handler.
package link

// Handler decides the flows that a guest opens.
type Handler interface{}
