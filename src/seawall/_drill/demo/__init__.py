"""`seawall demo`: a travel orchestrator survives a slow agent."""
