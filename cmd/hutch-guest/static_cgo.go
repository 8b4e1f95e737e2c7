//go:build cgo && linux

//go:debug netdns=go

package main

// A plain `go install` uses cgo wherever there is a C compiler. This program runs
// in images that have another C library or none, so it is then linked statically.
// The C library's name lookups would load the image's modules, so they find nothing.

/*
#cgo LDFLAGS: -static
enum { NO_RECOVERY = -4 };

int getaddrinfo(void *node, void *service, void *hints, void *result) { return NO_RECOVERY; }
void freeaddrinfo(void *result) {}
const char *gai_strerror(int code) { return "the C library looks up no names here"; }
int getgrouplist(void *user, unsigned group, void *groups, int *count) { return *count = 0; }
int getgrgid_r(unsigned id, void *entry, void *buffer, unsigned long size, void **result) { *result = 0; return 0; }
int getgrnam_r(void *name, void *entry, void *buffer, unsigned long size, void **result) { *result = 0; return 0; }
int getpwuid_r(unsigned id, void *entry, void *buffer, unsigned long size, void **result) { *result = 0; return 0; }
int getpwnam_r(void *name, void *entry, void *buffer, unsigned long size, void **result) { *result = 0; return 0; }
*/
import "C"
