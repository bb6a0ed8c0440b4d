"""What A2A, MCP and HTTP messages mean. No I/O."""
