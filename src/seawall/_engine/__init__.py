"""The one call path that every front drives."""
