"""The SQLite file: its format and migrations, its permissions, and its transactions."""

import os
import random
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Literal, TypeVar

from seawall._store.base import FORMAT, StoreUnavailable, StoreUnreadable

T = TypeVar("T")
#: A "write" survives the death of the process, and a "durable" one a power cut too.
Mode = Literal["read", "write", "durable"]

_APPLICATION_ID = int.from_bytes(b"SWAL")
#: A file up to this size is checked whole before the first write. A larger one would hold up calls.
_CHECKED_BYTES = 8 * 2**20

#: Step n takes a file from format n to n + 1. A released step never changes: add the next one.
#: Times are Unix milliseconds.
MIGRATIONS: tuple[tuple[str, ...], ...] = (
    (
        """CREATE TABLE records (
            seq INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, kind TEXT NOT NULL,
            state TEXT NOT NULL, resolved INTEGER NOT NULL, created INTEGER NOT NULL,
            updated INTEGER NOT NULL, due INTEGER, claims INTEGER NOT NULL,
            version TEXT NOT NULL, data TEXT NOT NULL)""",
        "CREATE INDEX records_by_group ON records (kind, state, resolved)",
        "CREATE INDEX records_by_due ON records (kind, due) WHERE due IS NOT NULL",
        "CREATE INDEX records_by_age ON records (resolved, updated)",
        """CREATE TABLE entries (
            namespace TEXT NOT NULL, key TEXT NOT NULL, expires INTEGER NOT NULL,
            version TEXT NOT NULL, value TEXT NOT NULL, PRIMARY KEY (namespace, key))""",
        "CREATE INDEX entries_by_expiry ON entries (namespace, expires)",
        """CREATE TABLE namespaces (
            name TEXT PRIMARY KEY, revision TEXT NOT NULL DEFAULT '',
            size INTEGER NOT NULL DEFAULT 0)""",
        """CREATE TRIGGER entry_added AFTER INSERT ON entries BEGIN
            INSERT INTO namespaces (name, size) VALUES (new.namespace, 1)
            ON CONFLICT (name) DO UPDATE SET size = size + 1; END""",
        """CREATE TRIGGER entry_removed AFTER DELETE ON entries BEGIN
            UPDATE namespaces SET size = size - 1 WHERE name = old.namespace; END""",
        """CREATE TABLE tickets (
            pool TEXT NOT NULL, ticket TEXT NOT NULL, place INTEGER NOT NULL,
            expires INTEGER NOT NULL, PRIMARY KEY (pool, ticket)) WITHOUT ROWID""",
        "CREATE INDEX tickets_by_place ON tickets (pool, place)",
        "CREATE TABLE audit (seq INTEGER PRIMARY KEY, at INTEGER NOT NULL, data TEXT NOT NULL)",
    ),
)


class SqliteFile:
    """One connection, opened on demand and shared by threads."""

    def __init__(self, path: Path, timeout: float) -> None:
        self._path = path
        self._timeout = timeout
        self._lock = threading.RLock()
        self._db: sqlite3.Connection | None = None
        self._inode = 0
        self._durable = False
        self._checked = False
        #: Whether damage has been met, and the state of the file when a check last confirmed it.
        self._suspect = False
        self._damaged: tuple[int, int, int] | None = None
        self._jitter = random.Random()
        with _registry_lock:
            _files.add(self)

    def run(self, mode: Mode, work: Callable[[sqlite3.Connection, int], T]) -> T:
        """Run `work(db, now)` in one transaction, waiting up to the timeout for other writers.

        SQLite's own busy handler backs off to 100 ms, which starves a process among busy
        writers, and it does not cover the switch to WAL. So the waiting is done here.
        """
        deadline = time.monotonic() + self._timeout
        while True:
            with self._lock:
                try:
                    return self._transact(mode, work)
                except (sqlite3.Error, OSError, ValueError) as error:
                    busy = _code(error) in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL)
                    if not busy or time.monotonic() > deadline:
                        self._suspect |= _code(error) == sqlite3.SQLITE_CORRUPT
                        self.close()
                        raise self._explain(error) from error
            time.sleep(self._jitter.uniform(0.0002, 0.002))

    def empty_log(self) -> None:
        """Empty the -wal file, which keeps old pages. Left undone if others stay busy too long."""
        deadline = time.monotonic() + self._timeout
        while time.monotonic() < deadline:
            with self._lock, suppress(sqlite3.Error):
                db = self._db
                if db is None or not db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
                    return
            time.sleep(self._jitter.uniform(0.0002, 0.002))

    def close(self) -> None:
        with self._lock:
            db, self._db = self._db, None
            if db is not None:
                with suppress(sqlite3.Error):
                    db.close()

    def _transact(self, mode: Mode, work: Callable[[sqlite3.Connection, int], T]) -> T:
        if self._db is None or self._replaced():
            self.close()
            self._db = self._open()
        db = self._db
        if mode != "read" and (self._suspect or not self._checked):
            self._refuse_damaged(db)
        if mode != "read" and self._durable != (mode == "durable"):
            db.execute(f"PRAGMA synchronous = {'FULL' if mode == 'durable' else 'NORMAL'}")
            self._durable = mode == "durable"
        db.execute("BEGIN" if mode == "read" else "BEGIN IMMEDIATE")
        try:
            # A newer release may have migrated the file since it was opened.
            self._refuse_newer(db.execute("PRAGMA user_version").fetchone()[0])
            result = work(db, time.time_ns() // 1_000_000)
            db.commit()
        except BaseException:
            db.rollback()
            raise
        return result

    def _refuse_damaged(self, db: sqlite3.Connection) -> None:
        """Most writes would miss a damaged page and succeed. What can be read may still be."""
        stat = self._path.stat()
        state = (stat.st_ino, stat.st_size, stat.st_mtime_ns)
        is_due = self._suspect or stat.st_size <= _CHECKED_BYTES
        if is_due and (state == self._damaged or not _is_sound(db)):
            self._suspect, self._damaged = True, state
            self.close()  # so that a copy restored in its place is read afresh
            raise self._corrupt("it fails SQLite's integrity check")
        self._checked, self._suspect = True, False

    def _corrupt(self, cause: object) -> StoreUnreadable:
        return StoreUnreadable(
            f"{self._path} is corrupt or is not a Seawall store ({cause}); it was left as it "
            "is: restore it from a backup, or move it away to start an empty one"
        )

    def _replaced(self) -> bool:
        try:
            return self._path.stat().st_ino != self._inode
        except FileNotFoundError:
            return True

    def _open(self) -> sqlite3.Connection:
        self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path = self._path.resolve()
        # Only ever open a file that is new: closing any descriptor drops this process's locks.
        with _creation_lock, suppress(FileExistsError):
            os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
        self._inode = path.stat().st_ino
        db = sqlite3.connect(path, timeout=0, isolation_level=None, check_same_thread=False)
        try:
            found = self._format(db)
            _make_private(path)
            db.execute("PRAGMA journal_mode = WAL")
            db.execute("PRAGMA synchronous = FULL")
            db.execute("PRAGMA secure_delete = ON")
            db.execute(f"PRAGMA journal_size_limit = {16 * 2**20}")
            self._durable = True
            if found < FORMAT:
                self._migrate(db)
        except BaseException:
            db.close()
            raise
        return db

    def _format(self, db: sqlite3.Connection) -> int:
        owner, found, tables = db.execute(
            "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master) "
            "FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if owner != _APPLICATION_ID and (owner or found or tables):
            raise StoreUnreadable(
                f"{self._path} is another program's database; give Seawall a file of its own"
            )
        self._refuse_newer(found)
        return int(found)

    def _refuse_newer(self, found: int) -> None:
        if found > FORMAT:
            raise StoreUnreadable.newer(self._path, found)

    def _migrate(self, db: sqlite3.Connection) -> None:
        db.execute("BEGIN IMMEDIATE")
        for step in MIGRATIONS[self._format(db) :]:
            for statement in step:
                db.execute(statement)
        db.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
        db.execute(f"PRAGMA user_version = {FORMAT}")
        db.commit()

    def _explain(self, error: Exception) -> StoreUnavailable:
        code = _code(error)
        if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB) or isinstance(error, ValueError):
            return self._corrupt(error)
        cause = {
            sqlite3.SQLITE_FULL: "the disk is full",
            sqlite3.SQLITE_IOERR: "a read or write failed; the disk may be full or over its quota",
            sqlite3.SQLITE_BUSY: f"another process kept it locked for {self._timeout:g} s",
            sqlite3.SQLITE_CANTOPEN: "it can't be opened; check that this user owns the file",
        }.get(code, getattr(error, "strerror", None) or str(error))
        return StoreUnavailable(f"the store {self._path} is unavailable: {cause}")


def _code(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _is_sound(db: sqlite3.Connection) -> bool:
    try:
        return db.execute("PRAGMA integrity_check(1)").fetchall() == [("ok",)]
    except sqlite3.Error as error:
        if _code(error) != sqlite3.SQLITE_CORRUPT:
            raise
        return False


def _make_private(path: Path) -> None:
    """SQLite gives new -wal and -shm files the mode of the database."""
    for name in (str(path), f"{path}-wal", f"{path}-shm"):
        with suppress(FileNotFoundError):
            if (mode := os.stat(name).st_mode) & 0o077:
                os.chmod(name, mode & 0o700)


# A child that inherits a connection believes that it holds the parent's file locks, even on
# connections that it opens later. So none is open across a fork; both sides reopen on demand.
_files: weakref.WeakSet[SqliteFile] = weakref.WeakSet()
_registry_lock = threading.RLock()
_creation_lock = threading.Lock()
_paused: list[SqliteFile] = []


def _before_fork() -> None:
    _registry_lock.acquire()
    for file in list(_files):
        file._lock.acquire()
        _paused.append(file)
        file.close()


def _after_fork() -> None:
    while _paused:
        _paused.pop()._lock.release()
    _registry_lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
    )
