"""What peers return: contracts, quoting and token limits. No I/O."""
