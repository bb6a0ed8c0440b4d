"""State that outlives or spans processes: SQLite and Redis."""
