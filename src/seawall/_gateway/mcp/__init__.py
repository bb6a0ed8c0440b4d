"""MCP through the gateway, and through `seawall mcp`."""
