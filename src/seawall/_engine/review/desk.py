"""One wall's side of the review queue: it files records, and hears what people decide."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from functools import partial
from random import Random
from typing import Any, ParamSpec, Protocol, TypeVar

from seawall._config.review import Judge, Review
from seawall._engine.review import records
from seawall._engine.review.deferred import Branch, Job, Services, Update
from seawall._engine.review.holds import SharedHolds
from seawall._engine.review.judging import Sample, Sampler, Verdict
from seawall._engine.review.payload import Arguments, capture
from seawall._engine.storage import Storage
from seawall._engine.webhook import Webhook
from seawall._policy.outcome import Outcome
from seawall._policy.quarantine import Strike
from seawall._store.base import Draft, Entry, Record, Store, StoreError

P = ParamSpec("P")
T = TypeVar("T")

_log = logging.getLogger("seawall")

#: Samples that may wait for the store's worker, which has more pressing writes to make.
_MAX_SAMPLES_QUEUED = 32
_MAX_VERDICT_CHARS = 2000
#: What an event and a webhook say of a record, besides its id, kind and state.
_ANNOUNCED = ("dependency", "skill", "tenant", "plan", "branch", "status", "score")


class Host(Protocol):
    """What the desk asks of its wall, from any thread."""

    def announce(self, kind: str, dependency: str, **details: Any) -> None: ...
    def judged(self, dependency: str, peer: str | None, score: float) -> None: ...
    def hold(self, dependency: str, mark: str, seconds: float) -> None: ...
    def release(self, dependency: str, mark: str) -> None: ...
    def tenant(self, name: str) -> AbstractContextManager[Any]: ...


class Desk:
    """Safe from any thread. Only `follow_up` waits for the store, to vouch for its ticket."""

    def __init__(
        self, settings: Review, storage: Storage | None, host: Host, rng: Random | None = None
    ) -> None:
        self._settings = settings
        self._storage = storage
        self._host = host
        self._rng = rng or Random()
        self._lock = threading.Lock()
        self._holds: SharedHolds | None = None
        self._jobs: dict[str, Job[..., Any]] = {}
        self._samplers: dict[str, Sampler] = {}
        self._sample_room = threading.BoundedSemaphore(_MAX_SAMPLES_QUEUED)
        self._samples_paused = False
        self._verdicts_seen: set[str] = set()
        headers = {k: v.get_secret_value() for k, v in settings.webhook_headers.items()}
        self._webhook = Webhook(settings.webhook, headers) if settings.webhook else None

    def start(self) -> None:
        """Follow the holds and the scores in the store. A repeat costs next to nothing."""
        if self._holds is None and self._storage is not None:
            with self._lock:
                if self._holds is None:
                    self._holds = SharedHolds(self._storage, self._host.hold, self._host.release)
                    self._storage.watch(records.VERDICTS, self._verdicts_changed)

    def close(self) -> None:
        """Stop judging and retrying, and see the last announcements out. It blocks briefly."""
        for sampler in list(self._samplers.values()):
            sampler.close()
        for job in list(self._jobs.values()):
            job.close()
        if self._webhook is not None:
            if self._storage is not None and self._storage.started:
                try:  # records are announced once written, so let those in the queue through
                    self._storage.call_sync(lambda store: None)
                except StoreError:
                    _log.warning("closing before every review record was announced")
            self._webhook.close()

    # Held inputs

    def held(
        self,
        *,
        dependency: str,
        skill: str,
        tenant: str | None,
        mark: str,
        strikes: Sequence[Strike],
        now: float,
        hold: float,
        payload: Any,
    ) -> None:
        """Share a new hold and file its record. `now` is on the clock of the strikes."""
        self.start()
        if self._holds is None:
            return
        self._holds.publish(dependency, mark, hold)
        unix = time.time()
        failures = [
            {
                "at": records.timestamp(unix - (now - strike.at)),
                "peer": strike.peer.url,
                "status": strike.fault.status.value,
                "reason": strike.reason,
            }
            for strike in strikes[-100:]
        ]
        data = {
            "dependency": dependency,
            "skill": skill,
            "tenant": tenant,
            "fingerprint": mark,
            "held_until": records.timestamp(unix + min(hold, 3e9)),
            "failures": failures,
            "input": capture(payload, self._settings),
        }
        self._file(Draft(records.HELD, data))

    # Samples

    def sampler(self, dependency: str, settings: Judge | None) -> Sampler | None:
        if settings is None:
            return None

        def report(sample: Sample, verdict: Verdict | None) -> None:
            if verdict is not None:
                self._host.judged(dependency, sample.peer, verdict.score)
            if verdict is None or verdict.score < settings.review_below:
                self._file_sample(sample, verdict)

        sampler = self._samplers[dependency] = Sampler(dependency, settings, self._rng, report)
        return sampler

    def _file_sample(self, sample: Sample, verdict: Verdict | None) -> None:
        if self._storage is None or not self._sample_room.acquire(blocking=False):
            return

        def add(store: Store) -> None:
            waiting = Counter[str]()
            for tally in store.tallies():
                waiting[tally.kind] += 0 if tally.resolved else tally.count
            was_paused = self._samples_paused
            self._samples_paused = waiting[records.SAMPLE] >= self._settings.max_samples
            if not self._samples_paused:
                draft = Draft(records.SAMPLE, self._sample_data(sample, verdict))
                store.add(draft)
                self._announce(draft)
            elif not was_paused:
                _log.warning(
                    "%d samples wait for review, which is `review.max_samples`; "
                    "no more are filed until some are resolved",
                    waiting[records.SAMPLE],
                )

        self._storage.submit(add).add_done_callback(lambda _: self._sample_room.release())

    def _sample_data(self, sample: Sample, verdict: Verdict | None) -> dict[str, Any]:
        has_words = verdict is not None and verdict.reason and self._settings.payloads
        return {
            "dependency": sample.dependency,
            "skill": sample.skill,
            "tenant": sample.tenant,
            "peer": sample.peer,
            "score": verdict and float(verdict.score),
            "verdict": str(verdict.reason)[:_MAX_VERDICT_CHARS] if verdict and has_words else None,
            "input": capture(sample.input.raw, self._settings),
            "output": capture(sample.output.raw, self._settings),
        }

    def _verdicts_changed(self, entries: dict[str, Entry]) -> None:
        seen, self._verdicts_seen = self._verdicts_seen, set(entries)
        for key in sorted(entries.keys() - seen, key=lambda key: entries[key].ttl):
            verdict = entries[key].value
            self._host.judged(verdict["dependency"], verdict["peer"], verdict["score"])

    # The roles of gather

    def deferred(
        self,
        name: str,
        function: Callable[P, Awaitable[T]],
        *,
        on_update: Callable[[Update], object],
        idempotent: bool,
    ) -> Job[P, T]:
        if idempotent is not True:
            raise ValueError("deferred work is repeated, so it must be idempotent; else escalate")
        storage = self._required_storage("deferred work")
        services = Services(
            storage, self._settings.deferred, self._rng, self._host.tenant, self._announce
        )
        job = Job(name, function, on_update, services)
        if self._jobs.setdefault(name, job) is not job:
            raise ValueError(f"there is already a deferred job named {name!r}")
        return job

    def check_roles(self, roles: Mapping[str, str], branches: Mapping[str, object]) -> None:
        """Refuse, before anything runs, a role that could not be honoured. Call it on the loop."""
        for name, branch in branches.items():
            role = roles.get(name)
            if role == "escalate":
                self._required_storage(f"branch {name!r}, which escalates,")
            elif role == "deferred":
                if not isinstance(branch, Branch) or branch.job not in self._jobs.values():
                    raise ValueError(
                        f"branch {name!r} is deferred, so it must outlive this process: make a "
                        "job with wall.deferred(...) and pass job(arguments) as the branch"
                    )
                branch.job.start()

    async def follow_up(
        self,
        role: str,
        plan: str | None,
        name: str,
        branch: object,
        outcome: Outcome[Any],
        tenant: str | None,
    ) -> str | None:
        """File a failed branch. Returns its ticket, or None if it is not known to be on disk."""
        facts = {
            "dependency": outcome.dependency,
            "skill": outcome.tool,
            "tenant": tenant,
            "plan": plan,
            "branch": name,
            "peer": outcome.peer,
            "status": outcome.status.value,
            "executed": outcome.executed.value,
            "reason": outcome.reason,
        }
        if role == "deferred":
            assert isinstance(branch, Branch)
            draft = branch.draft(facts, (outcome.retry_after_ms or 0) / 1000)
        else:
            draft = Draft(records.ESCALATION, {**facts, "input": self._arguments_of(branch)})
        try:
            return await self._required_storage(role).wait(self._file(draft))
        except StoreError:
            return None  # the storage logs a record that it could not keep

    def _arguments_of(self, branch: object) -> dict[str, Any] | None:
        if isinstance(branch, partial):
            return capture(Arguments(branch.args, branch.keywords), self._settings)
        return None

    def _required_storage(self, user: str) -> Storage:
        if self._storage is None:
            raise ValueError(f'{user} needs a store: set store = "sqlite:///seawall.db"')
        return self._storage

    # Filing

    def _file(self, draft: Draft) -> Future[str]:
        def announce(kept: Future[str]) -> None:
            if kept.exception() is None:
                self._announce(draft)

        future = self._required_storage("a record").add(draft)
        future.add_done_callback(announce)
        return future

    def _announce(self, record: Draft | Record) -> None:
        facts = {key: record.data[key] for key in _ANNOUNCED if record.data.get(key) is not None}
        dependency = facts.pop("dependency")
        facts.update(record=record.id, record_kind=records.kind_of(record), state=record.state)
        self._host.announce("review", dependency, **facts)
        if self._webhook is not None:
            # `text` is what chat services show. It holds no name, since those can carry mark-up.
            text = (
                f"Seawall: {facts['record_kind']}, {record.state}. seawall review show {record.id}"
            )
            self._webhook.send({"event": "review", "dependency": dependency, **facts, "text": text})
