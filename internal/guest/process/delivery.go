package process

import (
	"bytes"
	"context"
	"encoding/binary"
	"io"
	"net/http"
	"sync/atomic"
	"time"

	"connectrpc.com/connect"

	"github.com/hutchbox/hutch/internal/guest/output"
	"github.com/hutchbox/hutch/internal/guest/rpc"
	"github.com/hutchbox/hutch/internal/guestapi"
	"github.com/hutchbox/hutch/internal/guestapi/processpb"
)

// delivery is one request for a command's events. It lies beneath Connect, which
// knows nothing of the acknowledgements that follow the request's message.
type delivery struct {
	http.ResponseWriter
	control      *http.ResponseController
	cancel       context.CancelFunc
	acknowledges bool
	reader       atomic.Pointer[output.Reader]
}

type deliveryKey struct{}

func deliveryOf(ctx context.Context) *delivery { return ctx.Value(deliveryKey{}).(*delivery) }

// Flush does nothing, so that frames which are ready together share a packet.
func (*delivery) Flush() {}

func withDelivery(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		ctx, cancel := context.WithCancel(r.Context())
		defer cancel()
		d := &delivery{
			ResponseWriter: w, control: http.NewResponseController(w), cancel: cancel,
			acknowledges: r.Header.Get(guestapi.AckHeader) != "",
		}
		defer func() {
			if reader := d.reader.Load(); reader != nil {
				reader.Detach()
			}
		}()
		r = r.WithContext(context.WithValue(ctx, deliveryKey{}, d))
		if !d.acknowledges {
			next.ServeHTTP(d, r)
			return
		}

		_ = d.control.EnableFullDuplex()
		body := r.Body
		message, err := readEnvelope(body)
		if err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
			return
		}
		r.Body = io.NopCloser(bytes.NewReader(message))
		hostDone := make(chan struct{})
		go func() {
			defer close(hostDone)
			defer cancel()
			d.readAcknowledgements(body)
		}()
		next.ServeHTTP(d, r)
		_ = d.control.Flush()
		<-hostDone
	})
}

func readEnvelope(body io.Reader) ([]byte, error) {
	envelope := make([]byte, 5)
	if _, err := io.ReadFull(body, envelope); err != nil {
		return nil, err
	}
	size := binary.BigEndian.Uint32(envelope[1:])
	if size > guestapi.MaxStreamRequest {
		return nil, &http.MaxBytesError{Limit: guestapi.MaxStreamRequest}
	}
	envelope = append(envelope, make([]byte, size)...)
	_, err := io.ReadFull(body, envelope[5:])
	return envelope, err
}

func (d *delivery) readAcknowledgements(body io.Reader) {
	var count [8]byte
	for {
		if _, err := io.ReadFull(body, count[:]); err != nil {
			return
		}
		if reader := d.reader.Load(); reader != nil {
			reader.Acknowledge(binary.BigEndian.Uint64(count[:]))
		}
	}
}

func (d *delivery) attach(c *Command, from *uint64) error {
	reader, err := c.log.Attach(output.Attachment{From: from, Acknowledges: d.acknowledges, Evict: func() {
		_ = d.control.SetWriteDeadline(time.Unix(1, 0))
		_ = d.control.SetReadDeadline(time.Unix(1, 0))
		d.cancel()
	}})
	if err != nil {
		return connect.NewError(connect.CodeOutOfRange, err)
	}
	d.reader.Store(reader)
	return nil
}

// stream sends the start event, the output and the end event.
func (d *delivery) stream(ctx context.Context, c *Command, send func(*processpb.ProcessEvent) error) error {
	reader := d.reader.Load()
	interval := rpc.KeepaliveInterval(ctx)
	keepalive := time.NewTimer(interval)
	defer keepalive.Stop()

	event := &processpb.ProcessEvent{Event: &processpb.ProcessEvent_Start{Start: &processpb.ProcessEvent_StartEvent{Pid: uint32(c.pid)}}}
	for {
		if event != nil {
			final := event.GetEnd() != nil
			reader.Frame(final)
			if err := send(event); err != nil || final {
				return err
			}
			keepalive.Reset(interval)
		}
		// At its deadline a call fails; it does not report the kill that follows.
		if err := ctx.Err(); err != nil {
			return err
		}
		data, ok, wait := reader.Next()
		switch {
		case ok:
			event = dataEvent(data)
			continue
		case wait == nil:
			event = &processpb.ProcessEvent{Event: &processpb.ProcessEvent_End{End: c.end}}
			continue
		}
		if err := d.control.Flush(); err != nil {
			return err
		}
		event = nil
		select {
		case <-wait:
		case <-ctx.Done():
		case <-keepalive.C:
			event = &processpb.ProcessEvent{Event: &processpb.ProcessEvent_Keepalive{Keepalive: &processpb.ProcessEvent_KeepAlive{}}}
		}
	}
}

func dataEvent(event output.Event) *processpb.ProcessEvent {
	data := &processpb.ProcessEvent_DataEvent{Offset: event.Offset}
	switch event.Stream {
	case output.Stdout:
		data.Output = &processpb.ProcessEvent_DataEvent_Stdout{Stdout: event.Data}
	case output.Stderr:
		data.Output = &processpb.ProcessEvent_DataEvent_Stderr{Stderr: event.Data}
	default:
		data.Output = &processpb.ProcessEvent_DataEvent_Pty{Pty: event.Data}
	}
	return &processpb.ProcessEvent{Event: &processpb.ProcessEvent_Data{Data: data}}
}
