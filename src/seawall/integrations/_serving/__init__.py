"""What the A2A and the MCP server wrappers share. Nothing here knows either SDK."""
