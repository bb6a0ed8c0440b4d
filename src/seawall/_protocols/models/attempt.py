"""One attempt on a model, without I/O. Both fronts drive it, so every attempt begins and ends here.

A front sends `body` to `path`, gives the response's head to `head`, and then each piece of the
body to `feed`, waiting no longer than `patience` for any of them. While `holding`, the caller has
seen nothing, so a failure is raised and the engine may try elsewhere. When that ends, the front
returns what `hand_over` gives. If that is no whole answer, it goes on until `over`, and passes on
what `feed` and `broke` return.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping

from seawall._content.limits import ENDLESS, Decompressor
from seawall._content.violation import Violation
from seawall._engine.api import Attempt, RemoteAttempt, with_own_codes
from seawall._policy.faults import Failure, Fault, refusal
from seawall._policy.limits.memory import COPIES, Account, no_room
from seawall._policy.outcome import Executed
from seawall._protocols.common import sse
from seawall._protocols.models import consequences, whole
from seawall._protocols.models.call import Answer, ModelFunction, error_answer, own_error, report_of
from seawall._protocols.models.errors import Kind, classify, error_of
from seawall._protocols.models.fields import Json, at, dumps, parsed
from seawall._protocols.models.request import ModelRequest
from seawall._protocols.models.secrets import Secrets
from seawall._protocols.models.stream import AnswerStream

#: How long a whole answer waits for its usage; and for the end of the body after its last event,
#: which only saves the connection.
_FOR_USAGE, _FOR_THE_END = 3.0, 0.25
_ABOUT_THE_BYTES = ("content-length", "content-encoding", "transfer-encoding")
#: An error body up to this long is parsed.
_MAX_ERROR = 64 * 2**10
#: In a peer's URL, a path or a model's name: OpenAI itself answers, perhaps through Azure.
_OPENAI = re.compile(r"\.openai\.|\.azure\.com|/deployments/| (?:gpt-\d|o\d)")
_WITH_USAGE = {"include_usage": True}


def first_token_limit(attempt: Attempt) -> float | None:
    """How long a stream may take to its first content."""
    dep = attempt.call.dep
    return None if dep.observing else dep.settings.first_token or dep.settings.idle_timeout


def no_content(attempt: Attempt) -> Failure:
    return _timeout(attempt, f"no content came within {first_token_limit(attempt) or 0:g} s")


def unread() -> Failure:
    return Failure(Fault.CUT, "the stream was not read to its end in time")


def _timeout(attempt: Attempt, reason: str) -> Failure:
    """A peer that has kept the caller waiting once gets a second turn only for want of a spare."""
    failure = Failure(Fault.TIMEOUT, reason)
    failure.only_elsewhere = attempt.call.dep.settings.fallback is not None
    return failure


class ModelAttempt:
    """See the module's docstring for the order of calls.

    Args:
        base: The path of the peer's URL.
        secrets: What the caller must not get back.
        own_key: Whether all callers share the key, so that a spent or bad one concerns them all.

    Attributes:
        headers: The response's, as they suit the bytes that are passed on.
        over: The body has been read for as long as it will be.
        must_abort: It broke off, and no bytes can tell the caller so.
        stored_ids: Those that the answer has shown so far.
    """

    holding = True
    over = must_abort = False
    _stream: AnswerStream | None = None
    _decoder: Decompressor | None = None
    #: The body is neither events of a generation nor JSON, and goes through as it comes.
    _opaque = False
    _silence = 0.0

    def __init__(
        self, attempt: Attempt, request: ModelRequest, base: str, secrets: Secrets, own_key: bool
    ) -> None:
        self.remote = remote = RemoteAttempt(attempt)
        self.request, self._secrets, self._own_key = request, secrets, own_key
        call, report = attempt.call, report_of(attempt)
        assert report is not None
        self.report, self._clock = report, call.clock
        settings = call.dep.settings
        self._adds_usage = report.ask_for_usage and remote.enforcing and request.lacks_usage
        changes: Json = {}
        if self._adds_usage:
            given = at(request.data, "stream_options")
            changes["stream_options"] = (given if isinstance(given, dict) else {}) | _WITH_USAGE
        if report.output_cap is not None:
            each = report.output_cap // request.dialect.candidates(request.data)
            is_openai = _OPENAI.search(f"{attempt.peer.url} {request.path} {report.model}")
            changes |= request.dialect.with_output_cap(request.data, each, bool(is_openai))
        self.path = request.path_at(base, settings.model)
        self.body = request.body_with(settings.model, changes)
        self._idle = remote.idle_timeout
        self._first = first_token_limit(attempt)
        self._rescues = remote.enforcing and settings.rescue and call.idempotent
        self._meter = remote.meter()
        self._held: list[bytes] = []
        self._held_size = 0
        self._account = Account(call.dep.runtime.memory, call.tenant)
        attempt.on_release(self._account.close)
        self._listening = attempt.started
        self._whole_ids: list[str] = []
        self.headers: dict[str, str] = {}

    @property
    def stored_ids(self) -> list[str]:
        return self._stream.stored_ids if self._stream else self._whole_ids

    @property
    def takes_comments(self) -> bool:
        """Whether keep-alive comments may go between the pieces. Google's SDK raises for one."""
        whole_events = self._stream is not None and self.remote.enforcing
        return whole_events and self.request.dialect.protocol != "gemini"

    # Waiting

    def patience(self) -> float:
        """Seconds to wait for the peer from now on. Call `waited` after the wait."""
        now, stream = self._clock(), self._stream
        self._listening = now
        if stream is None or not (stream.began or stream.finished):
            waits_for_content = stream is not None or (self.request.streams and not self.headers)
            if self._first is not None and waits_for_content:
                return self.remote.attempt.started + self._first - now
            limit = self._idle if self._opaque else None
        elif stream.finished and self.remote.enforcing:
            limit = min(_FOR_THE_END if stream.closed else _FOR_USAGE, self._idle or math.inf)
        else:
            limit = self._idle
        return math.inf if limit is None else limit - self._silence

    def waited(self) -> None:
        """Only the wait for the peer is silence, and not the time that a slow caller takes."""
        self._silence += self._clock() - self._listening

    def silence(self) -> Failure:
        """The failure of a peer that has used up its `patience`."""
        if self._opaque or (self._stream is not None and self._stream.began):
            return _timeout(self.remote.attempt, f"the stream was silent for {self._idle or 0:g} s")
        return no_content(self.remote.attempt)

    # The response

    def head(self, status: int, headers: Mapping[str, str]) -> None:
        """`headers` have lower-case names."""
        request, remote, report = self.request, self.remote, self.report
        report.status, report.headers = status, headers
        remote.heard(headers)
        if 300 <= status < 400:
            reason = f"the peer redirects (HTTP {status}); list its final URL in `peers`"
            raise refusal(Fault.CALLER, reason)
        self.headers = {name: headers[name] for name in headers if name not in _ABOUT_THE_BYTES}
        media = self.headers.setdefault("content-type", "application/json").partition(";")[0]
        if "content-encoding" in headers:
            self._decoder = Decompressor(headers["content-encoding"], ENDLESS)
        is_json = media.strip().lower().endswith("json")
        if status >= 400:
            return
        if not request.dialect.generates:
            self._opaque = remote.call.options.streaming and not is_json and status == 200
            self.holding = not self._opaque
        # Without `alt=sse`, Gemini streams one JSON list, which is read whole.
        elif "event-stream" in media or (request.streams and not (is_json and request.may_list)):
            self._stream = AnswerStream(
                request.dialect,
                report,
                self._meter.max_bytes,
                candidates=request.dialect.candidates(request.data),
                thorough=self._rescues,
                timed=self._idle is not None,
                hide_usage=self._adds_usage,
            )
            self.headers["content-type"] = "text/event-stream; charset=utf-8"
            self.holding = remote.enforcing or not remote.call.options.streaming

    def feed(self, chunk: bytes) -> bytes:
        """The next piece of the body, or b"" at its end. Returns what to pass on."""
        try:
            if not chunk:
                passed = self._flush()
            elif self._decoder is None:
                passed = self._read(chunk)
            else:
                passed = b"".join([self._read(piece) for piece in self._decoder.feed(chunk)])
        except sse.EventTooLarge as error:
            return self.broke(Violation(str(error), executed=Executed.UNKNOWN))
        except Failure as failure:
            return self.broke(failure)
        stream = self._stream
        has_failed = stream is not None and stream.closed and not stream.finished
        if not chunk or (has_failed and self.remote.enforcing):
            return passed + self._close()
        return passed

    def _read(self, piece: bytes) -> bytes:
        stream, remote = self._stream, self.remote
        if stream is None and self.holding:
            self._meter.feed(piece)
            self._hold(piece)
            return b""
        began = stream is not None and stream.began
        # A long answer is no fault. Only what cannot be passed on is capped by default.
        kept = self.holding and not (began and remote.call.options.streaming)
        if kept or remote.call.contract is not None:
            remote.checked(self._measure, piece)
        if stream is None:
            self._silence = 0.0
            return piece
        finished, passed = stream.finished, stream.feed(piece)
        if stream.heard or stream.finished is not finished:
            stream.heard, self._silence = False, 0.0
        if stream.began is not began:
            self.report.first_token = self._clock() - remote.attempt.started
            remote.attempt.answered()
        if not remote.enforcing:
            passed = self._secrets.scrub(piece)
        if self.holding:
            self._hold(passed)
            return b""
        if stream.pending or self._account.size:
            self._count(stream.pending)
        return passed

    def _measure(self, piece: bytes) -> bytes:
        self._meter.count(len(piece))
        return piece

    def _count(self, size: int) -> None:
        if not self._account.resize(COPIES * size):
            raise no_room(self.remote.call.tenant, Executed.UNKNOWN)

    def _hold(self, data: bytes) -> None:
        self._held.append(data)
        self._held_size += len(data)
        stream = self._stream
        size = self._held_size + (stream.pending if stream else 0)
        if stream is None or not (stream.began and self.remote.call.options.streaming):
            self._count(size)
        elif not stream.closed:
            # An answer that is too large to hold goes on as a stream, with no rescue.
            fits = self._rescues and size <= self._meter.max_bytes
            self.holding = fits and self._account.resize(COPIES * size)

    # The end

    def _flush(self) -> bytes:
        if self._decoder is not None:
            self._decoder.finish()
        last = self._stream.flush() if self._stream else b""
        if not self.remote.enforcing:
            last = b""
        elif self.holding:
            self._held.append(last)
            last = b""
        return last

    def broke(self, failure: Failure) -> bytes:
        """The body cannot be read on. Returns the last bytes for the caller, unless `holding`."""
        return self._close(failure)

    def leave(self, reason: str = "the caller stopped reading") -> bytes:
        """`broke`, when this side gives up on a stream. It does nothing once `over`."""
        return b"" if self.over or self.holding else self._close(Failure(Fault.CANCELLED, reason))

    def _close(self, failure: Failure | None = None) -> bytes:
        self.over, stream, dialect = True, self._stream, self.request.dialect
        error: tuple[int, Json] | None = None
        broken = failure is not None
        if stream is not None:
            stream.end()
            if stream.finished:
                failure = self._cut_by_budget()
            elif stream.error is not None:
                failure, status = self._failure_of(None, stream.error, has_run=True)
                error = status, self._shown(stream.error, status)
                failure.value = error_answer(dialect, *error)
            elif stream.garbled:
                failure = Failure(Fault.TRANSIENT, "an event of the stream is not JSON")
            elif failure is None:
                failure = Failure(Fault.TRANSIENT, "the stream ended before the answer did")
        last = dialect.terminator if stream is not None and self.remote.enforcing else b""
        if self.holding:
            self.holding = False
            self._held.append(last)
            try:
                if failure is not None:
                    self._held.clear()
                    raise self.remote.failed(failure)
            finally:
                failure = None  # Its traceback holds this frame.
            return b""
        if failure is not None:
            failure.__traceback__ = failure.__context__ = None
            failure = with_own_codes(self.remote.call, failure)
            if stream is not None and self.remote.enforcing:
                name = self.remote.call.dep.dependency
                last = dialect.error_event(*(error or own_error(name, failure)))
            else:
                self.must_abort = broken
        self.remote.attempt.finish(failure)
        return last

    def _cut_by_budget(self) -> Failure | None:
        """A caller who did not choose the cap will not look whether the answer stopped there."""
        cap, usage = self.report.output_cap, self.report.usage
        if cap is None or usage is None or usage.output < cap:
            return None
        reason = f"the answer was cut at {cap:,} tokens, all that was left of the budget"
        if self.request.output_cap is None and cap >= self.remote.call.dep.settings.output_cap:
            reason = f"the answer was cut at {cap:,} tokens: set a larger cap, or `output_cap`"
        return Failure(Fault.BUDGET, reason, executed=Executed.YES)

    def hand_over(self) -> Answer | bytes:
        """The whole answer, or the start of one that goes on as a stream. Raises its failure."""
        body, status = b"".join(self._held), self.report.status
        self._held.clear()
        if not self.over:
            self.remote.commit()
            return body
        if self._stream is None and status < 400:
            body, error, self._whole_ids = whole.read(body, self.request, self.report, self.remote)
            if error is not None:
                raise self._refused(None, error, body)
            if (cut := self._cut_by_budget()) is not None:
                try:
                    raise cut
                finally:
                    del cut  # Its traceback holds this frame.
        elif self._stream is None:
            error = error_of(parsed(body) if len(body) <= _MAX_ERROR else None)
            raise self._refused(status, error, body)
        return {"status": status, "headers": self.headers, "body": body.decode("latin-1")}

    def _refused(self, status: int | None, error: Json, body: bytes) -> Failure:
        failure, meant = self._failure_of(status, error, has_run=status is None)
        shown = self._shown(error, meant)
        headers = {name: value for name, value in self.headers.items() if self._is_clean(value)}
        if (status is None and self.remote.enforcing) or shown is not error:
            failure.value = error_answer(self.request.dialect, meant, shown)
            failure.value["headers"] = headers | failure.value["headers"]
        else:
            text = self._secrets.scrub(body).decode("latin-1")
            failure.value = {"status": self.report.status, "headers": headers, "body": text}
        return self.remote.failed(failure)

    def _is_clean(self, value: str) -> bool:
        return self._secrets.scrub(sent := value.encode("latin-1", "replace")) == sent

    def _failure_of(self, status: int | None, error: Json, *, has_run: bool) -> tuple[Failure, int]:
        request = self.request
        self._found = found = classify(status, error, request.mentions)
        headers = None if status is None else self.report.headers
        failure = consequences.failure_of(found, error, headers, has_run=has_run)
        if "seawall" not in error:
            consequences.apply(failure, found, self.remote.attempt, request, self._own_key)
        return failure, found.status

    def _shown(self, error: Json, status: int) -> Json:
        """`error` itself, unless it needs changing before the caller sees it."""
        if self._secrets and self._found.kind is Kind.BAD_KEY:  # It may quote a part of the key.
            kept = {key: error[key] for key in ("type", "code", "status") if key in error}
            error = kept | {"message": f"Seawall: {Kind.BAD_KEY.value} (HTTP {status})"}
        if not error.get("message") and self.report.status < 400:
            error = error | {"message": self._found.kind.value}
        scrubbed = self._secrets.scrub(written := dumps(error))
        return error if scrubbed == written else error_of(parsed(scrubbed))


class Sender(ModelFunction):
    """Makes each attempt with `begin`, which an injected fault may replace."""

    begin: Callable[[Attempt, ModelRequest, str, Secrets, bool], ModelAttempt] = ModelAttempt
