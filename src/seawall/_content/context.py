"""Many results as one piece of prompt that never exceeds a token limit."""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, runtime_checkable

from seawall._content.answers import answer_of
from seawall._content.data import Projection, to_loose_data
from seawall._content.quoting import Quoted, as_text, label
from seawall._content.tokens import abridge, estimate_tokens, largest
from seawall._policy.outcome import Outcome

Summariser = Callable[[Quoted, int], Awaitable[str]]

_log = logging.getLogger("seawall")

_MIN_TOKENS = 64
_MAX_RESULTS = 1000
_MAX_NOTES = 1000
#: A result cut shorter than this says too little to be worth its marks.
_MIN_CHARS = 80
_MIN_SUMMARY_TOKENS = 32
#: A result of no more tokens than this is not worth a summary.
_MIN_WORTH = 128
_NAMES_LISTED = 8


@runtime_checkable
class _Gathered(Protocol):
    @property
    def outcomes(self) -> Mapping[str, Outcome[Any]]: ...
    @property
    def tickets(self) -> Mapping[str, str]: ...


@dataclass(slots=True, eq=False)
class _Result:
    source: str
    text: str
    #: How long the text was before any of it was cut.
    length: int
    data: Any = None
    tokens: int = 0
    projected: bool = False
    summarised: bool = False
    summarising: bool = False

    def block(self, max_chars: int) -> str:
        text = self.text[:max_chars]
        block = str(Quoted(text, source=self.source))
        if self.summarised:
            block += "\n[That is a summary; details were left out.]"
        elif self.projected:
            block += "\n[Other fields were left out.]"
        if len(text) < self.length:
            block += f"\n[Cut: the last {self.length - len(text)} characters were left out.]"
        return block


class Context:
    """Collects results and renders them, quoted, within `max_tokens`.

    To fit, it first keeps only the `keep` fields, then summarises the oldest large results as new
    ones arrive, then cuts, and it says which of these it did. Gaps and fallback tags are kept
    apart from the results, so no summariser sees or drops them. Use it from one event loop.

    Args:
        count_tokens: Counts a text's tokens. The default is an estimate that errs high.
        summarise: `async (text: Quoted, max_tokens: int) -> str`. If there is none, or it fails
            or outlasts `summarise_timeout` seconds, lists and texts are shortened instead.
    """

    def __init__(
        self,
        max_tokens: int = 4000,
        *,
        keep: Iterable[str] = (),
        count_tokens: Callable[[str], int] = estimate_tokens,
        summarise: Summariser | None = None,
        summarise_timeout: float = 30.0,
    ) -> None:
        if not isinstance(max_tokens, int) or max_tokens < _MIN_TOKENS:
            raise ValueError(f"max_tokens must be a whole number of at least {_MIN_TOKENS}")
        if not summarise_timeout > 0:
            raise ValueError("summarise_timeout must be a positive number of seconds")
        self._max_tokens = max_tokens
        self._max_chars = max(100_000, 16 * max_tokens)
        self._keep = _projection(keep)
        self._count = count_tokens
        self._summarise = summarise
        self._summarise_timeout = summarise_timeout
        self._results: list[_Result] = []
        self._forgotten = 0
        #: (heading, source, status) to the advice for the model, in order of arrival.
        self._notes: dict[tuple[str, str, str], str] = {}
        self._unlisted_notes: Counter[str] = Counter()
        self._note_tokens = 0
        self._added = 0

    async def add(
        self, result: Any, *, source: str | None = None, keep: Iterable[str] | None = None
    ) -> None:
        """Add an `Outcome`, what `gather` returned, a `Quoted`, or any other value.

        Of an A2A `Reply` or an MCP tool result, it takes the data and text without the wrapping.

        `keep` replaces the context's own list for this result.
        """
        projection = self._keep if keep is None else _projection(keep)
        if isinstance(result, _Gathered):
            for branch, outcome in result.outcomes.items():
                name = f"{source}/{branch}" if source else branch
                self._add_outcome(outcome, name, projection, result.tickets.get(branch))
        elif isinstance(result, Outcome):
            self._add_outcome(result, source or result.tool, projection)
        else:
            self._add_value(result, source, projection)
        await self._make_room()

    def render(self) -> str:
        """The text for the prompt. By `count_tokens` it is at most `max_tokens` long."""
        for detail in ("advice", "names"):
            text = self._fit(self._note_lines(detail), len(self._results))
            if text is not None:
                return text
        for detail in ("names", "counts"):
            notes = self._note_lines(detail)
            shown = largest(0, len(self._results), partial(self._room_for, notes))
            if shown is not None:
                return self._fit(notes, shown) or ""
        text = "\n".join([*self._note_lines("counts"), "[All results were left out.]"])
        return text[: largest(1, len(text), lambda n: self._fits(text[:n])) or 0]

    __str__ = render

    def _add_outcome(
        self, outcome: Outcome[Any], source: str, keep: Projection | None, ticket: str | None = None
    ) -> None:
        if not outcome.ok:
            status = outcome.status.value + (f", ticket {ticket}" if ticket else "")
            self._note("Missing", source, status, outcome)
            return
        if outcome.fallback is not None:
            self._note("Degraded", source, f"fallback {label(outcome.fallback.target)}", outcome)
        self._add_value(outcome.value, source, keep)

    def _note(self, heading: str, source: str, status: str, outcome: Outcome[Any]) -> None:
        account = outcome.for_model()
        if heading == "Missing" and account["executed"] != "no" and not outcome.idempotent:
            status += ", may have run"
        key = heading, label(source), status
        if key in self._notes:
            return
        if len(self._notes) < _MAX_NOTES:
            self._notes[key] = account["detail"].replace(outcome.tool, label(outcome.tool))
            self._note_tokens += self._count(_note_line(key, self._notes[key])) + 1
        else:
            self._unlisted_notes[heading] += 1

    def _add_value(self, value: Any, source: str | None, keep: Projection | None) -> None:
        self._added += 1
        if isinstance(value, Quoted):
            value, source = value.raw, source or value.source
        if (answer := answer_of(value)) is not None:
            fields, source = to_loose_data(answer.data), source or answer.source
            whole = answer._replace(data=fields).whole()
        else:
            fields = whole = value if type(value) is str else to_loose_data(value)
        data = keep(fields) if keep is not None and isinstance(fields, dict | list) else whole
        result = _Result(source or f"result {self._added}", "", 0, data)
        result.projected = data is not whole and data != whole
        self._set_text(result, as_text(data))
        self._results.append(result)
        if len(self._results) > _MAX_RESULTS:
            del self._results[0]
            self._forgotten += 1

    def _set_text(self, result: _Result, text: str) -> None:
        result.text, result.length = text[: self._max_chars], len(text)
        result.tokens = self._count(result.block(self._max_chars)) + 1

    async def _make_room(self) -> None:
        limit = max(self._max_tokens - self._note_tokens, self._max_tokens // 2)
        for result in list(self._results):
            share = limit // len(self._results)
            if result.summarised or result.summarising or result.tokens <= max(share, _MIN_WORTH):
                continue
            excess = sum(other.tokens for other in self._results) - limit
            if excess <= 0:
                return
            # Halving at least leaves room for the next results, so each costs one summary at most.
            allowed = max(share, min(result.tokens - excess, result.tokens // 2))
            marks = self._count(_Result(result.source, "", 0, summarised=True).block(0)) + 2
            await self._shorten(result, max(allowed - marks, _MIN_SUMMARY_TOKENS))

    async def _shorten(self, result: _Result, tokens: int) -> None:
        result.summarising = True
        try:
            summary = await self._ask_summariser(result, tokens)
        finally:
            result.summarising = False
        if summary is None:
            summary = self._abridge(result, tokens)
        result.summarised, result.data = True, None
        self._set_text(result, summary)

    def _abridge(self, result: _Result, tokens: int) -> str:
        bare = self._count(str(Quoted("", source="")))

        def fits(text: str) -> bool:
            return (
                len(text) <= self._max_chars
                and self._count(str(Quoted(text, source=""))) - bare <= tokens
            )

        return abridge(result.data, fits, self._max_chars)

    async def _ask_summariser(self, result: _Result, tokens: int) -> str | None:
        if self._summarise is None:
            return None
        unread = result.length - len(result.text)
        try:
            async with asyncio.timeout(self._summarise_timeout):
                summary = await self._summarise(Quoted(result.text, source=result.source), tokens)
            if not isinstance(summary, str):
                raise TypeError("a summary is text")
        except Exception as error:
            _log.warning("the summariser failed (%s); shortening instead", type(error).__name__)
            return None
        return f"[The last {unread} characters were not read.] {summary}" if unread else summary

    def _note_lines(self, detail: str) -> list[str]:
        if detail == "advice" and not self._unlisted_notes:
            return [_note_line(key, advice) for key, advice in self._notes.items()]
        lines = []
        for heading in ("Missing", "Degraded"):
            named = [f"{source} ({status})" for h, source, status in self._notes if h == heading]
            listed = named if detail != "counts" else []
            rest = len(named) - len(listed) + self._unlisted_notes[heading]
            if rest:
                listed = [*listed, f"{rest} more" if listed else f"{rest} results"]
            if listed:
                lines.append(f"[{heading}: {', '.join(listed)}. Tell the user.]")
        return lines

    def _fits(self, text: str) -> bool:
        return self._count(text) <= self._max_tokens

    def _room_for(self, notes: list[str], shown: int) -> bool:
        return self._fits(self._compose(notes, shown, _MIN_CHARS))

    def _fit(self, notes: list[str], shown: int) -> str | None:
        """The newest `shown` results, the longest cut to one length; None if they can't fit."""
        if sum(result.tokens for result in self._results) <= 2 * self._max_tokens:
            whole = self._compose(notes, shown, self._max_chars)
            if self._fits(whole):
                return whole
        longest = max([_MIN_CHARS, *(len(result.text) for result in self._results)])
        chars = largest(_MIN_CHARS, longest, lambda n: self._fits(self._compose(notes, shown, n)))
        return None if chars is None else self._compose(notes, shown, chars)

    def _compose(self, notes: list[str], shown: int, max_chars: int) -> str:
        first = len(self._results) - shown
        lines = list(notes)
        if first or self._forgotten:
            # Only as many names as surely leave room for the notes.
            listed = min(_NAMES_LISTED, self._max_tokens // 250)
            sources = list(dict.fromkeys(label(result.source) for result in self._results[:first]))
            names = ", ".join(sources[:listed] + ["..."] * (len(sources) > listed))
            origin = f", from {names}" if listed and sources else ""
            lines.append(f"[{first + self._forgotten} results were left out for space{origin}.]")
        lines.extend(result.block(max_chars) for result in self._results[first:])
        return "\n".join(lines)


def _note_line(key: tuple[str, str, str], advice: str) -> str:
    heading, source, status = key
    return f"[{heading}: {source} ({status}). {advice}]"


def _projection(keep: Iterable[str]) -> Projection | None:
    paths = [keep] if isinstance(keep, str) else list(keep)
    return Projection(paths) if paths else None
