"""MCP behind walls, on the official SDK."""

from seawall._extras import needs_extra

with needs_extra("mcp"):
    from seawall.integrations.mcp._client import MCPClient
    from seawall.integrations.mcp._server import MCPGuard

__all__ = ["MCPClient", "MCPGuard"]
