"""Implements each operation once, for the commands, the pages, the HTTP API and MCP."""
