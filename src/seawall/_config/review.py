"""The root `[review]` table, and a dependency's `judge` table."""

from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo

from seawall._config.references import load_reference
from seawall._config.values import (
    Count,
    PositiveCount,
    PositiveDuration,
    Section,
    Share,
    Size,
    Url,
    config_dir,
)


def _callable(value: Any, info: ValidationInfo) -> Any:
    if isinstance(value, str):
        value = load_reference(value, config_dir(info))
    if value is not None and not callable(value):
        raise ValueError('expected a function, or a reference to one such as "my_module:name"')
    return value


def _http(url: str) -> str:
    if not url.lower().startswith(("http://", "https://")):
        raise ValueError("a webhook needs an http:// or https:// URL")
    return url


Function = Annotated[Any, BeforeValidator(_callable)]


class Deferred(Section):
    """How the deferred branches of a plan are retried."""

    attempts: PositiveCount = 10
    base: PositiveDuration = 5.0
    max: PositiveDuration = 900.0


class Review(Section):
    """The queue of held inputs, escalations and sampled outputs."""

    #: How long a resolved record stays. An open one stays until somebody acts on it.
    retention: PositiveDuration = 30 * 86400.0
    max_records: PositiveCount = 10_000
    payloads: bool = True
    max_payload: Size = 256 * 2**10
    webhook: Annotated[Url, AfterValidator(_http)] | None = Field(default=None, repr=False)
    webhook_headers: dict[str, str] = Field(default_factory=dict, repr=False)
    deferred: Deferred = Field(default_factory=Deferred)


class Judge(Section):
    """Scoring of a sample of one dependency's outputs."""

    #: An async function from a `Sample` to a score. With none, samples wait for a person.
    call: Function = None
    sample: Share = 0.05
    slots: PositiveCount = 2
    queue: Count = 16
    timeout: PositiveDuration = 60.0
    #: A sample that scores below this is also put in the review queue.
    review_below: Share = 0.5
