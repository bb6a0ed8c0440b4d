"""Where shared state lives (`store`) and how processes share it (`[fleet]`)."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated
from urllib.parse import parse_qsl, unquote, urlsplit

from pydantic import Field, PlainSerializer, PlainValidator, ValidationInfo

from seawall._config.values import (
    ConfigPath,
    Duration,
    PositiveCount,
    PositiveDuration,
    Section,
    config_dir,
)

_EXPECTED = 'expected "sqlite:///seawall.db", "redis://host:6379/0" or, with TLS, "rediss://..."'
_USES_TLS = {"redis": False, "valkey": False, "rediss": True, "valkeys": True}
#: Each option's spellings: ours, and those of redis-py's URLs.
_OPTIONS = {
    "prefix": "prefix",
    "ca": "ca",
    "ssl_ca_certs": "ca",
    "cert": "cert",
    "ssl_certfile": "cert",
    "key": "key",
    "ssl_keyfile": "key",
}


@dataclass(frozen=True)
class SqliteUrl:
    """A store in one file, for the processes of one host."""

    path: Path

    def __str__(self) -> str:
        return f"sqlite:///{self.path}"


@dataclass(frozen=True)
class RedisUrl:
    """A store in Redis or Valkey. Neither `str` nor `repr` shows the credentials."""

    host: str
    port: int = 6379
    db: int = 0
    username: str | None = field(default=None, repr=False)
    password: str | None = field(default=None, repr=False)
    tls: bool = False
    ca: Path | None = None
    cert: Path | None = None
    key: Path | None = None
    prefix: str = "seawall"
    #: The config file's folder, where records wait while the store is down.
    folder: Path = field(default=Path(), repr=False, compare=False)

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        query = "" if self.prefix == "seawall" else f"?prefix={self.prefix}"
        return f"{'rediss' if self.tls else 'redis'}://{host}:{self.port}/{self.db}{query}"


def parse_store_url(value: object, folder: Path) -> SqliteUrl | RedisUrl:
    """Read a store URL. No error quotes it, since any part may be a misplaced password."""
    if isinstance(value, SqliteUrl | RedisUrl):
        return value
    if not isinstance(value, str) or not value.strip().isprintable():
        raise ValueError(_EXPECTED)
    scheme, _, rest = value.strip().partition("://")
    if scheme.lower() in ("sqlite", "sqlite3"):
        return _sqlite(rest, folder)
    if scheme.lower() in _USES_TLS:
        return _redis(rest, _USES_TLS[scheme.lower()], folder)
    raise ValueError(_EXPECTED)


def _sqlite(rest: str, folder: Path) -> SqliteUrl:
    name = rest.removeprefix("/")
    if name in ("", ":memory:") or name.endswith("/") or "?" in name:
        raise ValueError(
            'name a file, with no options: "sqlite:///seawall.db" is beside the config file '
            'and "sqlite:////var/lib/seawall.db" is an absolute path'
        )
    return SqliteUrl((folder / Path(name).expanduser()).absolute())


def _redis(rest: str, tls: bool, folder: Path) -> RedisUrl:
    # Split at the last "@" ourselves, so that a password pasted with "/", "#" or "@" in it works.
    credentials, _, place = rest.rpartition("@")
    username, colon, password = credentials.partition(":")
    if not colon:
        username, password = "", username
    try:
        parts = urlsplit(f"//{place}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not host or port == 0 or " " in host:
        raise ValueError(
            'expected a host and an optional port, as in "redis://:password@host:6379"'
        )
    db = parts.path.strip("/") or "0"
    if not re.fullmatch(r"[0-9]{1,5}", db):
        raise ValueError('the path of a Redis URL is a database number, as in "redis://host/0"')
    options = _options(parts.query)
    prefix = options.pop("prefix", "seawall")
    if not re.fullmatch(r"[\w.:-]{1,64}", prefix, re.ASCII):
        raise ValueError("`prefix` takes 1 to 64 letters, digits and the marks . : _ -")
    if options and not tls:
        raise ValueError('certificates need TLS: write "rediss://"')
    if "key" in options and "cert" not in options:
        raise ValueError("`key` needs `cert`, the client certificate that it belongs to")
    files = {name: (folder / Path(text).expanduser()).absolute() for name, text in options.items()}
    return RedisUrl(
        host=host,
        port=port or 6379,
        db=int(db),
        username=unquote(username) or None,
        password=unquote(password) or None,
        tls=tls,
        ca=files.get("ca"),
        cert=files.get("cert"),
        key=files.get("key"),
        prefix=prefix,
        folder=folder.absolute(),
    )


def _options(query: str) -> dict[str, str]:
    pairs = parse_qsl(query, keep_blank_values=True)
    if any(name not in _OPTIONS for name, _ in pairs):
        raise ValueError("the options of a Redis URL are `prefix`, `ca`, `cert` and `key`")
    return {_OPTIONS[name]: text for name, text in pairs}


def _validate(value: object, info: ValidationInfo) -> SqliteUrl | RedisUrl:
    return parse_store_url(value, config_dir(info))


StoreUrl = Annotated[
    SqliteUrl | RedisUrl,
    PlainValidator(_validate, json_schema_input_type=str),
    PlainSerializer(str),  # a dump has no credentials
]


class Fleet(Section):
    """How this process works with the others that use the same store."""

    #: The longest that one store operation may take before the store counts as down.
    timeout: Annotated[Duration, Field(ge=0.01, le=60)] = 1.0
    #: How often to look for what other processes changed.
    poll: Annotated[Duration, Field(ge=0.005, le=60)] = 0.05
    #: How long a dead process keeps its fleet slots and claims.
    lease: Annotated[Duration, Field(ge=0.5, le=3600)] = 10.0
    #: What a fleet cap is divided by while the store is down; by default, the processes last seen.
    instances: PositiveCount | None = None
    #: The folder in which records wait while the store is down.
    spool: ConfigPath | None = None
    #: How long a resolved record is kept.
    retention: PositiveDuration = 30 * 86400.0
