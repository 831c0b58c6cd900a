"""An MCP server for the notes in a folder. It speaks stdio, or HTTP if given a port."""

import sys
from pathlib import Path

from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations

NOTES = Path("notes")
server = MCPServer("notes", log_level="ERROR")


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
def list_notes() -> dict[str, str]:
    """List the notes by title."""
    return {note.name: note.read_text() for note in sorted(NOTES.glob("*"))}


@server.tool(annotations=ToolAnnotations(read_only_hint=False, destructive_hint=False))
def add_note(title: str, text: str) -> str:
    """Save a note under a one-word title."""
    if not title.isalnum():
        raise ToolError("A title is one word.")
    NOTES.mkdir(exist_ok=True)
    (NOTES / title).write_text(text)
    return f"Saved {title}."


if __name__ == "__main__":
    if len(sys.argv) > 1:
        server.run("streamable-http", port=int(sys.argv[1]))
    else:
        server.run()
