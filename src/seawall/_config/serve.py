"""The `[serve]` table: what the server wrappers grant to the requests that they take."""

from typing import Self

from pydantic import Field, model_validator

from seawall._config.plan import BudgetLimits
from seawall._config.values import Section, Words


class Serve(Section):
    #: For each limit that a request does not bring itself.
    budget: BudgetLimits = Field(default_factory=BudgetLimits)
    #: The most that a request may bring. A limit that is left out here is that of `budget`.
    max_budget: BudgetLimits = Field(default_factory=BudgetLimits)
    #: Patterns of HTTP paths that need no credentials.
    public_paths: Words = ("/.well-known/*", "*/.well-known/agent-card.json")
    #: Take A2A context ids that callers choose, although two tenants may choose the same one.
    caller_contexts: bool = False

    @model_validator(mode="after")
    def _default_within_most(self) -> Self:
        for name, most in self.max_budget:
            usual = getattr(self.budget, name)
            if most is not None and usual is not None and usual > most:
                raise ValueError(f"budget.{name} is more than max_budget.{name}")
        return self
