"""Agent Cards: caching and signatures."""

from seawall._config.values import Section


class Card(Section):
    """A dependency's `card` table."""
