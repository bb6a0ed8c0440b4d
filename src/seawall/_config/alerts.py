"""When a person is told."""

from seawall._config.values import Section


class Alerts(Section):
    """The `[alerts]` table."""
