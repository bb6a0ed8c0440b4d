"""Settings that only MCP servers have."""

from seawall._config.values import Section


class McpServerKeys(Section):
    """Keys that every dependency's settings inherit."""
