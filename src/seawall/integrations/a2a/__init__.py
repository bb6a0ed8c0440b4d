"""Seawall for the official A2A SDK."""

from seawall._extras import needs_extra

with needs_extra("a2a"):
    from seawall.integrations.a2a._client import A2AClient
    from seawall.integrations.a2a._reply import Reply
    from seawall.integrations.a2a._server import A2AHandler

__all__ = ["A2AClient", "A2AHandler", "Reply"]
