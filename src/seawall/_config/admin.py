"""The dashboard and the admin port."""

from seawall._config.values import Section


class Admin(Section):
    """The `[admin]` table."""
