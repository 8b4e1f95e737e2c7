package mcp

import (
	sdk "github.com/modelcontextprotocol/go-sdk/mcp"
)

func (s *session) addTools(server *sdk.Server) {
	tool := func(name, title string, hints sdk.ToolAnnotations, description string) *sdk.Tool {
		return &sdk.Tool{Name: name, Title: title, Description: description, Annotations: &hints}
	}
	var (
		runs     = sdk.ToolAnnotations{}
		reads    = sdk.ToolAnnotations{ReadOnlyHint: true, OpenWorldHint: new(false)}
		adds     = sdk.ToolAnnotations{DestructiveHint: new(false), OpenWorldHint: new(false)}
		replaces = sdk.ToolAnnotations{OpenWorldHint: new(false)}
	)
	add(s, server, tool("run_command", "Run a command", runs,
		"Run a bash command in the sandbox, and return its output and exit status. Each call is a new shell with no input: "+
			"files last, but cd and export do not. Long output keeps its start and end. Set background for a server or a long job."), s.runCommand)
	add(s, server, tool("run_code", "Run code", runs,
		"Run code in the sandbox, and return what it printed, its error, and in Python the value of its last expression. "+
			"Charts, and image files that it saves in the working directory or /tmp, come back as images. "+
			"Variables last between calls, unless the result says that they do not."), s.runCode)
	add(s, server, tool("read_file", "Read a file", reads,
		"Read a text file in the sandbox, or view a PNG, JPEG, GIF or WebP image. A long file comes in parts, each of which says where the next begins."), s.readFile)
	add(s, server, tool("write_file", "Write a file", replaces,
		"Create or replace a text file in the sandbox, making its directories. To change part of a file, use edit_file."), s.writeFile)
	add(s, server, tool("edit_file", "Edit a file", replaces,
		"Replace exact text in a file in the sandbox. The text must occur once, unless replace_all is set. The file keeps its encoding and line ends."), s.editFile)
	add(s, server, tool("list_files", "List files", reads,
		"List a directory in the sandbox, with the size of each file. It does not descend into .git, node_modules, __pycache__ or .venv."), s.listFiles)
	add(s, server, tool("preview_url", "Get a preview URL", adds,
		"Return the URL at which the user's browser reaches a web server in the sandbox. Start the server first, with run_command in the background. "+
			"Inside the sandbox, use localhost instead."), s.previewURL)
	add(s, server, tool("snapshot", "Take a snapshot", adds,
		"Save the sandbox's files, processes and variables under a name, so that rollback can return to them. Take one before a risky step."), s.snapshot)
	add(s, server, tool("rollback", "Roll back", replaces,
		"Return the sandbox to a snapshot, and lose all that was done since. Mounted folders, and requests already sent, are not undone."), s.rollback)
	add(s, server, tool("end_sandbox", "End the sandbox", replaces,
		"End the sandbox, and delete its files and snapshots. A later call gets a fresh one."), s.endSandbox)
}
