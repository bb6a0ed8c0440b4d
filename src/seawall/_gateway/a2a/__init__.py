"""A2A through the gateway: 1.0 on JSON-RPC and HTTP+JSON, and 0.3 on JSON-RPC."""
