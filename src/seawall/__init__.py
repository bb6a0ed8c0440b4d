"""Failure isolation for AI agents."""
