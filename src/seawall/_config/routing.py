"""How a dependency with several peers chooses among them."""

from seawall._config.values import Section, Share


class Routing(Section):
    """The cost that decides where a call goes."""


class Ejection(Section):
    """When a peer is taken out of the choice."""

    max_share: Share = 0.5
