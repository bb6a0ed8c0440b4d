"""Seawall at the boundaries of other libraries. Each module needs its extra."""
