"""State that outlives or spans processes: SQLite on one host, Redis or Valkey for a fleet."""

from seawall._config.store import RedisUrl, SqliteUrl
from seawall._store.base import (
    ABSENT,
    KEEP,
    RECORDS,
    AuditEntry,
    Draft,
    Entry,
    Limits,
    Record,
    Store,
    StoreError,
    StoreFull,
    StoreUnavailable,
    StoreUnreadable,
    Tally,
    Tickets,
)
from seawall._store.encoding import MAX_BYTES, key_of, new_token

__all__ = [
    "ABSENT",
    "KEEP",
    "MAX_BYTES",
    "RECORDS",
    "AuditEntry",
    "Draft",
    "Entry",
    "Limits",
    "Record",
    "Store",
    "StoreError",
    "StoreFull",
    "StoreUnavailable",
    "StoreUnreadable",
    "Tally",
    "Tickets",
    "key_of",
    "new_token",
    "open_store",
]


def open_store(
    url: SqliteUrl | RedisUrl, *, timeout: float = 5.0, limits: Limits | None = None
) -> Store:
    """The store at `url`, not yet connected. `timeout` bounds the wait for a lock or a reply."""
    if isinstance(url, SqliteUrl):
        from seawall._store.sqlite import SqliteStore

        return SqliteStore(url.path, timeout, limits or Limits())
    from seawall._store.redis import RedisStore

    return RedisStore(url, timeout, limits or Limits())
