package model

import (
	"io"
	"maps"
	"strings"
)

func with(base, more object) object {
	joined := maps.Clone(base)
	maps.Copy(joined, more)
	return joined
}

func readMessages(body node) (tools, results []string) {
	for _, tool := range body.at("tools").list() {
		tools = append(tools, tool.at("name").text())
	}
	for _, message := range body.at("messages").list() {
		for _, block := range message.at("content").list() {
			if block.at("type").text() == "tool_result" {
				results = append(results, block.at("content").text())
			}
		}
	}
	return tools, results
}

func writeMessages(w reply, turn Turn) {
	stop, block := "end_turn", object{"type": "text", "text": turn.Text}
	empty, delta := object{"text": ""}, object{"type": "text_delta", "text": turn.Text}
	if turn.Tool != "" {
		stop, block = "tool_use", object{"type": "tool_use", "id": "toolu_" + w.id, "name": turn.Tool, "input": turn.Input}
		empty, delta = object{"input": object{}}, object{"type": "input_json_delta", "partial_json": encode(turn.Input)}
	}
	usage := object{"input_tokens": 1, "output_tokens": 1}
	message := object{"id": "msg_" + w.id, "type": "message", "role": "assistant", "model": w.model, "content": []object{}, "usage": usage}
	if !w.streamed {
		w.whole(with(message, object{"content": []object{block}, "stop_reason": stop}))
		return
	}
	w.event(object{"type": "message_start", "message": message})
	w.event(object{"type": "content_block_start", "index": 0, "content_block": with(block, empty)})
	w.event(object{"type": "content_block_delta", "index": 0, "delta": delta})
	w.event(object{"type": "content_block_stop", "index": 0})
	w.event(object{"type": "message_delta", "delta": object{"stop_reason": stop}, "usage": usage})
	w.event(object{"type": "message_stop"})
}

func readResponses(body node) (tools, results []string) {
	offered := body.at("tools").list()
	for _, item := range body.at("input").list() {
		offered = append(offered, item.at("tools").list()...)
		if strings.HasSuffix(item.at("type").text(), "_call_output") {
			results = append(results, item.at("output").text())
		}
	}
	for _, tool := range offered {
		for _, named := range append(tool.at("tools").list(), tool) {
			if name := named.at("name").text(); name != "" {
				tools = append(tools, name)
			}
		}
	}
	return tools, results
}

func writeResponses(w reply, turn Turn) {
	item := object{"id": "item_" + w.id, "status": "completed"}
	call := object{"call_id": "call_" + w.id, "name": turn.Tool}
	switch raw, custom := turn.Input.(string); {
	case turn.Tool == "":
		item = with(item, object{"type": "message", "role": "assistant", "content": []object{{"type": "output_text", "text": turn.Text, "annotations": []any{}}}})
	case custom:
		item = with(with(item, call), object{"type": "custom_tool_call", "input": raw})
	default:
		item = with(with(item, call), object{"type": "function_call", "arguments": encode(turn.Input)})
	}
	begun := object{"id": "resp_" + w.id, "object": "response", "created_at": 1, "model": w.model, "status": "in_progress", "output": []object{}}
	done := with(begun, object{"status": "completed", "output": []object{item}, "usage": object{
		"input_tokens": 1, "output_tokens": 1, "total_tokens": 2,
		"input_tokens_details": object{"cached_tokens": 0}, "output_tokens_details": object{"reasoning_tokens": 0},
	}})
	if !w.streamed {
		w.whole(done)
		return
	}
	w.event(object{"type": "response.created", "response": begun})
	w.event(object{"type": "response.output_item.done", "output_index": 0, "item": item})
	w.event(object{"type": "response.completed", "response": done})
}

func readChat(body node) (tools, results []string) {
	for _, tool := range body.at("tools").list() {
		tools = append(tools, tool.at("function").at("name").text())
	}
	for _, message := range body.at("messages").list() {
		if message.at("role").text() == "tool" {
			results = append(results, message.at("content").text())
		}
	}
	return tools, results
}

func writeChat(w reply, turn Turn) {
	stop, message := "stop", object{"role": "assistant", "content": turn.Text}
	if turn.Tool != "" {
		call := object{"index": 0, "id": "call_" + w.id, "type": "function", "function": object{"name": turn.Tool, "arguments": encode(turn.Input)}}
		stop, message = "tool_calls", object{"role": "assistant", "content": nil, "tool_calls": []object{call}}
	}
	head := object{"id": "chatcmpl-" + w.id, "object": "chat.completion.chunk", "created": 1, "model": w.model}
	usage := object{"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
	if !w.streamed {
		w.whole(with(head, object{"object": "chat.completion", "usage": usage, "choices": []object{{"index": 0, "message": message, "finish_reason": stop}}}))
		return
	}
	w.event(with(head, object{"choices": []object{{"index": 0, "delta": message}}}))
	w.event(with(head, object{"usage": usage, "choices": []object{{"index": 0, "delta": object{}, "finish_reason": stop}}}))
	_, _ = io.WriteString(w.w, "data: [DONE]\n\n")
}

func readGemini(body node) (tools, results []string) {
	for _, group := range body.at("tools").list() {
		for _, tool := range group.at("functionDeclarations").list() {
			tools = append(tools, tool.at("name").text())
		}
	}
	for _, content := range body.at("contents").list() {
		for _, part := range content.at("parts").list() {
			if result := part.at("functionResponse"); result.value != nil {
				results = append(results, result.at("response").text())
			}
		}
	}
	return tools, results
}

func writeGemini(w reply, turn Turn) {
	part := object{"text": turn.Text}
	if turn.Tool != "" {
		part = object{"functionCall": object{"name": turn.Tool, "args": turn.Input}}
	}
	body := object{
		"candidates":    []object{{"content": object{"role": "model", "parts": []object{part}}, "finishReason": "STOP"}},
		"usageMetadata": object{"promptTokenCount": 1, "candidatesTokenCount": 1, "totalTokenCount": 2},
	}
	if w.streamed {
		w.event(body)
	} else {
		w.whole(body)
	}
}
