"""Virtual time and injected faults."""
