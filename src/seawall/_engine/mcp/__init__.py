"""What the MCP client, the gateway and `seawall mcp` share."""
