"""The rules: synchronous, free of I/O, with time and randomness passed in."""
