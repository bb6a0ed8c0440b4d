"""Between the interface's types and the flat rows that both stores keep."""

import json
from collections.abc import Sequence
from typing import Any

from seawall._store.base import KEEP, Entry, Keep, Record, Tickets
from seawall._store.encoding import check_key, check_word, encode, millis


def record_from(row: Sequence[Any], now: int) -> Record:
    id, seq, kind, state, resolved, created, updated, due, claims, version, data = row
    return Record(
        id=id,
        seq=int(seq),
        kind=kind,
        state=state,
        resolved=bool(int(resolved)),
        data=json.loads(data),
        created=int(created) / 1000,
        updated=int(updated) / 1000,
        due_in=None if due in (None, "-") else max(0, int(due) - now) / 1000,
        claims=int(claims),
        version=version,
    )


def entry_from(row: Sequence[Any], now: int) -> Entry:
    expires, version, value = row
    return Entry(json.loads(value), (int(expires) - now) / 1000, version)


def changes_of(
    state: str | Keep, resolved: bool | Keep, data: Any, due_in: float | Keep | None
) -> dict[str, Any]:
    """The fields that an update sets, checked and encoded. `due` is milliseconds from now."""
    changes: dict[str, Any] = {}
    if state is not KEEP:
        changes["state"] = check_word(state)
    if resolved is not KEEP:
        changes["resolved"] = int(resolved)
    if data is not KEEP:
        changes["data"] = encode(data)
    if due_in is not KEEP:
        changes["due"] = None if due_in is None else millis(due_in)
    return changes


def check_tickets(pools: Sequence[Tickets]) -> None:
    for tickets in pools:
        check_key(tickets.pool)
        if tickets.limit < 0:
            raise ValueError("a pool's limit must not be negative")
        for ticket in (*tickets.waiting, *tickets.running, *tickets.done):
            check_word(ticket)
