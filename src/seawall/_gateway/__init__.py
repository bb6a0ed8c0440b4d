"""The reverse proxy for A2A agents and MCP servers."""
