"""The choices that are made for one call."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypedDict

from seawall._config.values import parse_duration
from seawall._content.contract import Contract

MAX_LABEL_LENGTH = 255
NO_INPUT: Any = object()


class Lazy:
    """An input that is only worked out if a fingerprint is needed."""

    __slots__ = ("make",)

    def __init__(self, make: Callable[[], object]) -> None:
        self.make = make

    def text(self) -> bytes | None:
        """The input's `sorted_json`, if a front has written it so as not to hold up its loop."""
        return None


@dataclass(slots=True)
class Options:
    """Per-call choices, never changed once made. None leaves a choice to the configuration."""

    skill: str | None = None
    key: str | None = None
    input: Any = NO_INPUT
    timeout: float | None = None
    idempotent: bool | None = None
    output: Contract | None = None
    fallback: Callable[..., Any] | None = None
    resource: str | None = None
    #: The URL of the peer that owns the task or session.
    peer: str | None = None
    #: A hook around a model's tool call: the loop guard applies, and the tool may guard itself.
    from_model: bool = False
    #: The function is a protocol client: it applies the contract and serves fallback peers.
    front: bool = False
    #: Items may reach the caller before the end, so two attempts must never race.
    streaming: bool = False
    #: A delegation, whatever the dependency's settings say.
    delegation: bool = False


NO_OPTIONS = Options()


class CallOptions(TypedDict, total=False):
    key: str | None
    skill: str | None
    input: Any
    timeout: float | str | None
    idempotent: bool | None
    output: Any
    fallback: Callable[..., Any] | None
    resource: str | None


def is_label(text: object) -> bool:
    """Whether it may be a key, a skill or a resource."""
    return isinstance(text, str) and 0 < len(text) <= MAX_LABEL_LENGTH and text.isprintable()


def with_options(base: Options, given: CallOptions) -> Options:
    """`base` with a user's options laid over it, checked."""
    changes: dict[str, Any] = dict(given)
    if unknown := changes.keys() - CallOptions.__optional_keys__:
        known = ", ".join(sorted(CallOptions.__optional_keys__))
        raise TypeError(f"unknown option {min(unknown)!r}; the options are {known}")
    for name in ("key", "skill", "resource"):
        if changes.get(name) is not None and not is_label(changes[name]):
            raise ValueError(
                f"`{name}` is a string of 1 to {MAX_LABEL_LENGTH} printable characters"
            )
    if changes.get("timeout") is not None:
        changes["timeout"] = parse_duration(changes["timeout"])
        if not changes["timeout"]:
            raise ValueError("`timeout` must be more than zero")
    if not isinstance(changes.get("idempotent"), bool | None):
        raise TypeError("`idempotent` is True or False")
    if changes.get("output") is not None:
        changes["output"] = Contract.of(changes["output"])
    if changes.get("fallback") is not None and not callable(changes["fallback"]):
        raise TypeError("`fallback` is a function; another dependency is named in the config")
    return replace(base, **changes) if changes else base
