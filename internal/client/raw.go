package client

import "net/http"

// Do sends a request as it is, with no key added. Like every call, it returns
// an *Error for any reply but a success.
func (c *Client) Do(req *http.Request) (*http.Response, error) { return c.do(req) }

// Do sends a request to the sandbox's daemon, with its token.
func (s *Sandbox) Do(req *http.Request) (*http.Response, error) {
	s.route(req)
	return s.client.do(req)
}
