"""Which processes report, which have been lost, and whose word counts for each dependency.

A snapshot is published twice. Under `SNAPSHOTS` it expires soon, because the first release takes
all that it finds there for running processes. Under `LAST_SEEN` it stays, unless its process ends
in good order.
"""

from collections.abc import Sequence

from seawall._services.monitoring.causes import diagnose
from seawall._services.monitoring.counts import Json, calls_in
from seawall._services.monitoring.merging import merged
from seawall._services.monitoring.packing import unpack
from seawall._services.monitoring.remedies import label_of
from seawall._services.monitoring.snapshot import RECENT, with_defaults
from seawall._store import Store

#: The numbers change with the format, so that releases in one rollout do not misread each other.
SNAPSHOTS, LAST_SEEN = "status.1", "last-seen.1"
#: A process publishes at least this often, and is lost after three such beats.
HEARTBEAT = 2.0
LOST_AFTER = 3 * HEARTBEAT
#: How long a lost process is shown: if it saw trouble, and if it saw none.
_KEPT, _KEPT_IF_WELL = 3600.0, 600.0
#: The most lost processes that are read, newest first. A crash loop leaves one each time.
_MAX_LOST = 50
_NAMED = 5


def publish(store: Store, id: str, packed: str, ttl: float) -> None:
    value = {"snapshot": packed, "heartbeat": HEARTBEAT}
    store.put(SNAPSHOTS, id, value | {"ttl": ttl}, ttl=ttl, evict=True)
    store.put(LAST_SEEN, id, value | {"ttl": _KEPT}, ttl=_KEPT, evict=True)


def withdraw(store: Store, id: str, *, crashed: bool) -> None:
    store.delete(SNAPSHOTS, id)
    if not crashed:
        store.delete(LAST_SEEN, id)


def published(store: Store) -> list[Json]:
    """The snapshot of each running or lost process, with its `age` and whether it is `lost`."""
    live = store.items(SNAPSHOTS)
    last_seen = store.items(LAST_SEEN, limit=len(live) + _MAX_LOST)
    snapshots = []
    for entry in (last_seen | live).values():
        snapshot, ttl = with_defaults(unpack(entry.value["snapshot"])), entry.value["ttl"]
        age = max(0.0, ttl - entry.ttl)
        # The first release has no heartbeat, and may publish as rarely as ten times a `ttl`.
        patience = LOST_AFTER if "heartbeat" in entry.value else max(LOST_AFTER, ttl * 0.3)
        snapshot["process"] |= {"age": age, "lost": age > patience}
        if age < _KEPT_IF_WELL or trouble_in(snapshot):
            snapshots.append(snapshot)
    return sorted(snapshots, key=lambda s: (s["process"]["host"], s["process"]["pid"]))


def workers(snapshots: Sequence[Json]) -> list[Json]:
    """Without the processes that only forked the others, unless there are no others yet."""
    working = [snapshot for snapshot in snapshots if not snapshot["process"]["preloader"]]
    return working or running(snapshots)


def running(snapshots: Sequence[Json]) -> list[Json]:
    return [snapshot for snapshot in snapshots if not snapshot["process"]["lost"]]


def trouble_in(snapshot: Json) -> dict[str, Json]:
    """The diagnosis of each dependency that one process found unwell."""
    found = {name: diagnose(name, part) for name, part in merged([snapshot]).items()}
    return {
        name: {key: diagnosis[key] for key in ("state", "cause", "evidence")}
        for name, diagnosis in found.items()
        if diagnosis["cause"] not in ("", "recovering", "override")
    }


def trouble_words(trouble: dict[str, Json]) -> str:
    """What `trouble_in` found, to follow the word "saw"."""
    saw = [f"{name} {label_of(one['cause'])}" for name, one in trouble.items()]
    more = f" and {len(saw) - _NAMED} more unwell" * (len(saw) > _NAMED)
    return (", ".join(saw[:_NAMED]) or "nothing wrong") + more


def fleet_view(snapshots: Sequence[Json]) -> dict[str, Json]:
    """Each dependency as the running processes see it, unless a lost one knows better.

    Then its `stale` is the age of what is shown.
    """
    snapshots = workers(snapshots)
    parts = merged(running(snapshots))
    lost = [snapshot for snapshot in snapshots if snapshot["process"]["lost"]]
    for snapshot in sorted(lost, key=lambda one: one["process"]["age"]):
        age, trouble = snapshot["process"]["age"], trouble_in(snapshot)
        for name, part in merged([snapshot]).items():
            if name not in parts or _knows_better(part, age, name in trouble, parts[name]):
                parts[name] = part | {"stale": age}
    return parts


def _knows_better(part: Json, age: float, saw_trouble: bool, newer: Json) -> bool:
    if not (saw_trouble or calls_in(part["recent"]) or part["in_flight"]):
        return False
    if newer["held_open"] or (newer["breaker"] != "closed" and not saw_trouble):
        return False
    if newer["quiet"] is None:
        return True
    since_a_call: float = newer["quiet"] + (newer["stale"] or 0.0)
    # After a crash loop, what the newest process saw is shown, whatever the others did.
    return since_a_call > (age if saw_trouble else max(age, RECENT))
