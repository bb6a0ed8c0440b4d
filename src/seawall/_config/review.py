"""The root `[review]` table, and a dependency's `judge` table."""

import inspect
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo

from seawall._config.references import load_reference
from seawall._config.transport import Headers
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


def _async(function: Any) -> Any:
    targets = (function, type(function).__call__)
    if function is not None and not any(map(inspect.iscoroutinefunction, targets)):
        raise ValueError("a judge must be an `async def`: a blocking one would stall every call")
    return function


def _http(url: str) -> str:
    if not url.lower().startswith(("http://", "https://")):
        raise ValueError("a webhook needs an http:// or https:// URL")
    return url


WebhookUrl = Annotated[Url, AfterValidator(_http)]
_AsyncFunction = Annotated[Any, BeforeValidator(_callable), AfterValidator(_async)]


class Deferred(Section):
    """How the deferred branches of a plan are retried."""

    attempts: PositiveCount = 10
    base: PositiveDuration = 5.0
    max: PositiveDuration = 900.0
    #: For one attempt, and again for the handler.
    timeout: PositiveDuration = 3600.0


class Review(Section):
    """The queue of held inputs, escalations and sampled outputs."""

    payloads: bool = True
    max_payload: Annotated[Size, Field(le=512 * 2**10)] = 256 * 2**10
    #: Sampling for review pauses while this many samples are open, so they can't fill the store.
    max_samples: PositiveCount = 1000
    webhook: WebhookUrl | None = Field(default=None, repr=False)
    webhook_headers: Headers = Field(default_factory=dict)
    deferred: Deferred = Field(default_factory=Deferred)


class Judge(Section):
    """Scoring of a sample of one dependency's outputs."""

    #: An async function from a `Sample` to a score. With none, samples wait for a person.
    call: _AsyncFunction = None
    sample: Share = 0.05
    slots: PositiveCount = 2
    queue: Count = 16
    timeout: PositiveDuration = 60.0
    #: A sample that scores below this is also put in the review queue.
    review_below: Share = 0.5
