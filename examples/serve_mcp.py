"""An MCP server with tenants, caps and budgets: python examples/serve_mcp.py [PORT]"""

import sys
from pathlib import Path

import uvicorn
from mcp.server.mcpserver import MCPServer

import seawall
from seawall.integrations.mcp import MCPGuard

wall = seawall.Seawall.load(Path(__file__).with_name("serve.toml"))
guard = MCPGuard(wall, "greeter")
server = MCPServer("Greeter", middleware=[guard])


@server.tool()
async def greet() -> str:
    """Say hello."""
    call = seawall.current()
    return f"Hello {call.tenant}, I had {call.remaining:.0f} s for this."


app = guard.protect(server.streamable_http_app())

if __name__ == "__main__":
    uvicorn.run(app, port=int(sys.argv[1]) if len(sys.argv) > 1 else 9002, proxy_headers=False)
