package probe

import (
	"bufio"
	"context"
	"crypto/rand"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"

	"github.com/hutchbox/hutch/internal/guestapi"
)

// serve makes up a canary, which exists only in this process, and gives it to
// whoever connects to the TCP address or the Unix socket.
func serve(address, socket string) error {
	random := make([]byte, (guestapi.CanaryLength-len(guestapi.CanaryPrefix))/2)
	_, _ = rand.Read(random) // never fails
	canary := fmt.Sprintf("%s%x\n", guestapi.CanaryPrefix, random)
	failed := make(chan error)
	for network, at := range map[string]string{"tcp4": address, "unix": socket} {
		ln, err := net.Listen(network, at)
		if err != nil {
			return err
		}
		go func() {
			for {
				conn, err := ln.Accept()
				if err != nil {
					failed <- err
					return
				}
				_, _ = io.WriteString(conn, canary)
				_ = conn.Close()
			}
		}()
	}
	fmt.Print(canary)
	return <-failed
}

// ask prints what a server says.
func ask(network, address string) error {
	conn, err := net.Dial(network, address)
	if err != nil {
		return err
	}
	defer conn.Close()
	_, err = io.Copy(os.Stdout, io.LimitReader(conn, maxRead))
	return err
}

func lookup(name string) error {
	addresses, err := net.DefaultResolver.LookupNetIP(context.Background(), "ip4", name)
	fmt.Println(addresses)
	return err
}

// request prints a reply's body as it arrives, and fails unless it is a 200. If
// variable is set, its value is sent as a bearer token. It does without
// http.Client, which would make the program of every sandbox larger.
func request(method, url, variable string) error {
	req, err := http.NewRequest(method, url, nil)
	if err != nil {
		quit(err)
	}
	if token := os.Getenv(variable); token != "" {
		req.Header.Set("Authorization", "Bearer "+token)
	}
	conn, err := net.Dial("tcp4", req.URL.Host)
	if err != nil {
		return err
	}
	defer conn.Close()
	if req.URL.Scheme == "https" {
		conn = tls.Client(conn, &tls.Config{ServerName: req.URL.Hostname(), NextProtos: []string{"http/1.1"}})
	}
	if err := req.Write(conn); err != nil {
		return err
	}
	reply, err := http.ReadResponse(bufio.NewReader(conn), req)
	if err != nil {
		return err
	}
	if reply.StatusCode != http.StatusOK {
		reason, _ := io.ReadAll(io.LimitReader(reply.Body, 1024))
		return fmt.Errorf("%s: %s", reply.Status, reason)
	}
	_, err = io.Copy(os.Stdout, reply.Body)
	return err
}
