"""The demo, the game day and simulation reports."""
