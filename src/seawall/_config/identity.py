"""How a caller's credentials name its tenant."""

from seawall._config.values import Section


class Identity(Section):
    """The `[identity]` table."""
