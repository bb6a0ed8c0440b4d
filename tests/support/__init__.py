"""Real peers and helpers that the tests share."""
