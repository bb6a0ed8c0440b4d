"""When a person is told."""

from typing import Annotated

from pydantic import Field

from seawall._config.review import WebhookUrl
from seawall._config.transport import Headers
from seawall._config.values import PositiveCount, Section, Share

_Objective = Annotated[Share, Field(gt=0, lt=1)]
_Factor = Annotated[float, Field(gt=1)]


class Alerts(Section):
    """The `[alerts]` table."""

    #: The share of calls that should succeed, and that of the dependencies which differ.
    objective: _Objective = 0.99
    objectives: dict[str, _Objective] = Field(default_factory=dict)
    page_burn: _Factor = 14.4
    ticket_burn: _Factor = 3.0
    #: Fewer errors than this in the long window are too few to judge by.
    min_errors: PositiveCount = 10
    sick_peers: Annotated[Share, Field(gt=0)] = 1 / 3
    #: A peer is sick when, load apart, it costs this many times the best.
    costlier: _Factor = 5.0
    webhook: WebhookUrl | None = Field(default=None, repr=False)
    webhook_headers: Headers = Field(default_factory=dict)

    def objective_of(self, dependency: str) -> float:
        return self.objectives.get(dependency, self.objective)
