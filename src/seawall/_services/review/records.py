"""What a person can do with review records. The command line and the dashboard both call this.

Every function blocks on the store: from an event loop, go through `Storage.call`. Each action is
written to the audit trail. What a record holds came from callers and peers, so show it as text.
"""

import json
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from typing import Any

from seawall._config.values import public_url
from seawall._policy.outcome import Outcome
from seawall._services.review.holds import release_hold, seconds_held
from seawall._services.review.tool_history import KIND, ToolKey, release_tool
from seawall._store.base import Draft, Record, Store

KINDS = ("held", "escalation", "sample", "deferred", KIND)
HELD, ESCALATION, SAMPLE, DEFERRED, TOOL = KINDS
#: The namespace through which a person's score reaches running processes.
VERDICTS = "verdicts"

#: A judge's verdict counts as one, since it may repeat the output.
_PAYLOADS = ("input", "output", "verdict", "before", "after")
_VERDICT_SECONDS = 600.0
_MAX_NOTE = 2000
_PAGE = 50
_TRIES = 5


class ReviewError(Exception):
    """The action does not apply to that record. The message says why."""


def kind_of(record: Record | Draft) -> str:
    """The kind as people see it. The store's kind for deferred work also names the job."""
    return record.kind.partition(".")[0]


def timestamp(unix: float) -> str:
    return datetime.fromtimestamp(unix, UTC).isoformat(timespec="seconds").replace("+00:00", "Z")


def view(record: Record, *, payloads: bool) -> dict[str, Any]:
    """A record as JSON-ready data, with or without what callers, peers and judges wrote."""
    return {
        "id": record.id,
        "kind": kind_of(record),
        "state": record.state,
        "resolved": record.resolved,
        "created": timestamp(record.created),
        "updated": timestamp(record.updated),
        **(record.data if payloads else without_payloads(record.data)),
        # The store has the URL whole, since a score finds its peer by that.
        **({"peer": public_url(record.data["peer"])} if "peer" in record.data else {}),
    }


def fields(view: dict[str, Any]) -> Iterator[tuple[str, list[str]]]:
    """What is worth showing of a record, each field as lines of text."""
    for key, value in view.items():
        if value in (None, "") or key == "resolved":
            continue
        if key == "failures":
            parts = ("at", "peer", "status", "reason")
            yield key, ["  ".join(str(row[p]) for p in parts if row.get(p)) for row in value]
        elif key in ("input", "output", "before", "after"):
            data = value["data"]
            text = data if isinstance(data, str) else json.dumps(data, indent=2, ensure_ascii=False)
            lines = [f"| {line}" for line in text.split("\n")]
            yield key, lines if value["complete"] else [*lines, "(not all of it could be kept)"]
        else:
            yield key, [value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)]


def held_for(store: Store, record: Record) -> float | None:
    """The seconds for which its input is still refused, whether or not the record is closed."""
    if record.kind != HELD:
        return None
    return seconds_held(store, record.data["dependency"], record.data["fingerprint"])


def headline(view: dict[str, Any]) -> str:
    """A few words on what a record is about, for a list."""
    if view["kind"] == HELD:
        return f"{view['skill']} failed {len(view['failures'])} times"
    if view["kind"] == TOOL:
        return f"{view['skill']} changed its {view['changed']}"
    if view["kind"] == SAMPLE:
        score = view.get("reviewer_score", view["score"])
        return f"{view['skill']} " + ("has no score" if score is None else f"scored {score:.2f}")
    attempts = f" after {view['attempts']} retries" if view.get("attempts") else ""
    return f"branch {view['branch']}: {view['status']}{attempts}"


def find(
    store: Store,
    *,
    kind: str | None = None,
    dependency: str | None = None,
    resolved: bool | None = False,
    before: int | None = None,
) -> Iterator[Record]:
    """Matching records, newest first, read a page at a time. `resolved=None` gives both sorts."""
    stored_kind = None if kind == DEFERRED else kind
    while page := store.records(kind=stored_kind, resolved=resolved, before=before, limit=_PAGE):
        for record in page:
            is_wanted = kind_of(record) in (KINDS if kind is None else (kind,))
            if is_wanted and dependency in (None, record.data.get("dependency")):
                yield record
        before = page[-1].seq


def get(store: Store, id: str) -> Record:
    record = store.record(id.strip())
    if record is None or kind_of(record) not in KINDS:
        raise ReviewError(f"there is no record {id!r}; `seawall review list --all` shows them")
    return record


def release(store: Store, id: str, *, by: str, note: str | None = None) -> Record:
    """Lift an input's hold, or approve a changed tool, in every process. Closes the record."""
    record = get(store, id)
    if record.kind not in (HELD, TOOL):
        raise ReviewError(f"{record.id} is no held input or tool, so there is nothing to release")
    checked_note(note)  # one that is too long must not leave the job half done
    held = record.data
    if record.kind == TOOL:
        key = ToolKey(held["dependency"], held["tenant"], held["skill"])
        release_tool(store, key, held["fingerprint"])
    else:
        release_hold(store, held["dependency"], held["tenant"], held["fingerprint"])
    if record.resolved:  # closed earlier, with its hold left standing
        return _act(store, id, "release", by, lambda now: {"data": now.data | _noted(note)})
    return _close(store, id, "released", "release", by, note)


def resolve(
    store: Store, id: str, *, by: str, note: str | None = None, score: float | None = None
) -> Record:
    """Close a record. A hold runs out by itself; deferred work is not tried again.

    `score`, from 0 to 1, is for a sample: it counts toward that peer's quality as a judge's would.
    """
    if score is None:
        return _close(store, id, "resolved", "resolve", by, note)
    if get(store, id).kind != SAMPLE:
        raise ReviewError(f"{id} is no sample, so it takes no score")
    if not 0 <= score <= 1:
        raise ReviewError("a score lies between 0 and 1")
    record = _close(store, id, "resolved", "resolve", by, note, reviewer_score=score)
    verdict = {"dependency": record.data["dependency"], "peer": record.data["peer"], "score": score}
    store.put(VERDICTS, record.id, verdict, ttl=_VERDICT_SECONDS, evict=True)
    return record


def drop(store: Store, id: str, *, by: str, note: str | None = None) -> Record:
    """Erase a record's payloads and close it, whether or not it was open."""
    closing = _closing(by, note)

    def change(record: Record) -> dict[str, Any]:
        data = {**without_payloads(record.data), **closing}
        return {"state": "dropped", "resolved": True, "data": data}

    record = _act(store, id, "drop", by, change)
    store.scrub()
    return record


def retry_now(store: Store, id: str, *, by: str, note: str | None = None) -> Record:
    """Make deferred work due at once, with all its attempts ahead of it."""
    fresh = {"attempts": 0, **_noted(note)}

    def change(record: Record) -> dict[str, Any]:
        _require_open(record)
        if kind_of(record) != DEFERRED:
            raise ReviewError(f"{record.id} is not deferred work")
        return {"state": "waiting", "due_in": 0.0, "data": record.data | fresh}

    return _act(store, id, "replay", by, change)


def replayed(
    store: Store, id: str, outcome: Outcome[Any], *, by: str, note: str | None = None
) -> Record:
    """Write down how a replay ended. Success releases a held input and resolves an escalation."""
    result = {"by": by, "status": outcome.status.value, "reason": outcome.reason}
    added = {"replay": result, **_noted(note)}
    record = _act(store, id, "replay", by, lambda now: {"data": now.data | added})
    if outcome.ok and record.kind == HELD:
        return release(store, id, by=by)
    return resolve(store, id, by=by) if outcome.ok and not record.resolved else record


def without_payloads(data: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in data.items() if key not in _PAYLOADS}


def checked_note(note: str | None) -> str | None:
    if note is not None and len(note) > _MAX_NOTE:
        raise ReviewError(f"a note is at most {_MAX_NOTE:,} characters")
    return note


def _noted(note: str | None) -> dict[str, Any]:
    return {} if checked_note(note) is None else {"note": note}


def _closing(by: str, note: str | None) -> dict[str, Any]:
    return {"closed_by": by, **_noted(note)}


def _require_open(record: Record) -> None:
    if record.resolved:
        raise ReviewError(f"{record.id} is already {record.state}")


def _close(
    store: Store, id: str, state: str, action: str, by: str, note: str | None, **fields: Any
) -> Record:
    fields.update(_closing(by, note))

    def change(record: Record) -> dict[str, Any]:
        _require_open(record)
        return {"state": state, "resolved": True, "data": {**record.data, **fields}}

    return _act(store, id, action, by, change)


def _act(
    store: Store, id: str, action: str, by: str, change: Callable[[Record], dict[str, Any]]
) -> Record:
    for _ in range(_TRIES):
        record = get(store, id)
        if changed := store.update(record.id, expect=record.version, **change(record)):
            store.audit({"action": f"review {action}", "record": record.id, "by": by})
            return changed
    raise ReviewError(f"{id} keeps changing; try again")
