"""An MCP server's tools behind walls: a timeout, a crash, and the call after it.

python examples/mcp_client.py

The file is its own stdio server.
"""

import asyncio
import os
import sys

from seawall import Seawall
from seawall.integrations.mcp import MCPClient


def serve():
    from mcp.server.mcpserver import MCPServer

    server = MCPServer("docs", log_level="ERROR")

    @server.tool()
    async def search(q: str) -> str:
        return f"3 pages about {q}"

    @server.tool()
    async def crawl(url: str) -> str:
        await asyncio.sleep(3600)
        return "crawled"

    @server.tool()
    async def convert(file: str) -> str:
        os._exit(1)

    server.run()


async def main():
    config = {"command": [sys.executable, __file__, "serve"], "skill": {"crawl": {"timeout": 0.5}}}
    wall = Seawall({"dependency": {"docs": config}})

    async with MCPClient(wall, "docs") as docs:
        tools = (await docs.list_tools()).tools
        print("tools:", *(tool.name for tool in tools))

        for name, arguments in [
            ("crawl", {"url": "https://example.com"}),  # hangs
            ("convert", {"file": "broken.pdf"}),  # kills the server
            ("search", {"q": "tides"}),  # works, on a new process
        ]:
            result = await docs.call_tool(name, arguments)
            print(result.content[0].text)


if __name__ == "__main__":
    serve() if sys.argv[1:] == ["serve"] else asyncio.run(main())
