"""Each question that a user can ask, answered once for the commands, pages, API and MCP."""
