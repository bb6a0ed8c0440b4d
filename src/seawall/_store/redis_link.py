"""The connection to a Redis or Valkey server or cluster, and what can go wrong with it."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.resources import files
from typing import Any

from seawall._config.store import RedisUrl
from seawall._extras import needs_extra
from seawall._store.base import StoreUnavailable

with needs_extra("redis"):
    import redis
    from redis.backoff import NoBackoff
    from redis.exceptions import RedisClusterException
    from redis.retry import Retry


class RedisLink:
    """Runs the store's script. It never repeats a command, which might have been carried out."""

    def __init__(self, url: RedisUrl, timeout: float) -> None:
        self._url = url
        self._timeout = timeout
        self._client: Any = None
        self._clustered = False
        self._script = files(__package__).joinpath("redis.lua").read_bytes()
        self._sha = hashlib.sha1(self._script, usedforsecurity=False).hexdigest()

    def run(self, keys: Sequence[str], arguments: Sequence[str | int]) -> Any:
        with self._connected() as client:
            try:
                return client.evalsha(self._sha, len(keys), *keys, *arguments)
            except redis.exceptions.NoScriptError:
                return client.eval(self._script, len(keys), *keys, *arguments)

    def warnings(self, key: str) -> list[str]:
        """Settings under which the server that holds `key` can lose data."""
        with self._connected() as client:
            where = {"target_nodes": client.get_node_from_key(key)} if self._clustered else {}
            try:
                info = client.info(**where)
            except redis.ResponseError:
                return [f"{self._url} refuses INFO, so check yourself that `appendonly` is on"]
        found = []
        if not info.get("aof_enabled", 1):
            found.append(
                f"the append-only file of {self._url} is off, so a restart loses review records "
                "and idempotency keys: set `appendonly yes`"
            )
        if info.get("maxmemory") and info.get("maxmemory_policy", "noeviction") != "noeviction":
            found.append(
                f"{self._url} evicts keys when its memory is full, Seawall's among them: "
                "set `maxmemory-policy noeviction`"
            )
        return found

    def close(self) -> None:
        client, self._client = self._client, None
        if client is not None:
            with suppress(redis.RedisError, OSError):
                client.close()

    @contextmanager
    def _connected(self) -> Iterator[Any]:
        try:
            try:
                # Two threads may race to connect; the loser's client is collected.
                client = self._client = self._client or self._connect()
                yield client
            except (redis.RedisError, RedisClusterException, OSError):
                self._client = None  # the next call finds the cluster's layout afresh
                raise
        except redis.AuthenticationError:
            raise self._down("it refused the user name or password") from None
        except redis.TimeoutError:
            raise self._down(f"it did not answer within {self._timeout:g} s") from None
        except redis.exceptions.OutOfMemoryError:
            raise self._down("it has reached its `maxmemory`") from None
        except (redis.RedisError, RedisClusterException, OSError, UnicodeError) as error:
            raise self._down(str(error)) from None

    def _down(self, cause: str) -> StoreUnavailable:
        if self._url.password:  # a server quotes the arguments of a command that it does not know
            cause = cause.replace(self._url.password, "***")
        cause = "".join(char if char.isprintable() else " " for char in cause[:300])
        return StoreUnavailable(f"the store {self._url} is unavailable: {cause}")

    def _connect(self) -> Any:
        url = self._url
        options: dict[str, Any] = {
            "host": url.host,
            "port": url.port,
            "username": url.username,
            "password": url.password,
            "socket_timeout": self._timeout,
            "socket_connect_timeout": self._timeout,
            "retry": Retry(NoBackoff(), 0),
            "decode_responses": True,
            "protocol": 2,
        }
        if url.tls:
            paths = {"ssl_ca_certs": url.ca, "ssl_certfile": url.cert, "ssl_keyfile": url.key}
            for name, path in paths.items():
                if path is not None:
                    if not path.is_file():
                        raise self._down(f"there is no file {path}")
                    options[name] = str(path)
            options |= {"ssl": True, "ssl_cert_reqs": "required", "ssl_check_hostname": True}
        client: Any = redis.Redis(db=url.db, **options)
        try:
            self._clustered = bool(client.info("cluster").get("cluster_enabled"))
        except redis.ResponseError:
            self._clustered = False
        if not self._clustered:
            return client
        client.close()
        return redis.RedisCluster(require_full_coverage=False, **options)
