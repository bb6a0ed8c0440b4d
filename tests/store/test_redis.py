"""Redis as people deploy it: passwords, TLS, clusters, and settings that lose data."""

import subprocess
import traceback
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from seawall._config.store import parse_store_url
from seawall._store import Draft, StoreUnavailable, StoreUnreadable, Tickets, open_store
from tests.store.conftest import until
from tests.support.programs import require
from tests.support.redis import RedisServer


def connect(text, folder=Path(), timeout=30):
    return closing(open_store(parse_store_url(text, folder), timeout=timeout))


def use_everything(store):
    assert store.check() == []
    assert store.add(Draft("later", 1, due_in=0))
    [record] = store.claim("later", lease=10)
    assert store.update(record.id, resolved=True)
    assert store.put("ns", "{other}", 1, ttl=10)
    assert store.lease([Tickets("{p}", 1, ["a"]), Tickets("q", 1, ["b"])], ttl=10) == {"a", "b"}
    store.audit("done")
    assert [len(part) for part in (store.records(), store.items("ns"), store.trail())] == [1, 1, 1]


def test_a_password_is_used_and_never_shown(tmp_path):
    with RedisServer(tmp_path, requirepass="s3/cr@t#") as server:
        with connect(f"redis://:s3/cr@t#@127.0.0.1:{server.port}/2") as store:
            use_everything(store)
        for credentials in ("", ":wrong-" + "guess@"):
            with (
                connect(f"redis://{credentials}127.0.0.1:{server.port}") as store,
                pytest.raises(StoreUnavailable, match="user name or password") as caught,
            ):
                store.check()
            assert "wrong-guess" not in "".join(traceback.format_exception(caught.value))


def test_a_user_confined_to_the_prefix_can_work(redis_server):
    rules = "on >pw ~{seawall}:* +@read +@write +@scripting +@connection +time -@dangerous"
    with redis_server.client() as admin:
        admin.execute_command("ACL", "SETUSER", "app", *rules.split())
    with connect(f"redis://app:pw@127.0.0.1:{redis_server.port}") as store:
        assert "refuses INFO" in store.check()[0]
        assert store.add(Draft("hold", 1))


def test_tls_checks_the_server_and_presents_a_client_certificate(tmp_path):
    request = (
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 -subj /CN=test "
        "-addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem"
    )
    command = [require("openssl"), *request.split()]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    files = {"tls_cert_file": cert, "tls_key_file": key, "tls_ca_cert_file": cert}
    with RedisServer(tmp_path, tls=True, **files) as server:
        trusted = f"{server.port}?ca=cert.pem&cert=cert.pem&key=key.pem"
        with connect(f"rediss://127.0.0.1:{trusted}", tmp_path) as store:
            use_everything(store)
        for place, cause in [
            (f"127.0.0.1:{server.port}", "CERTIFICATE_VERIFY_FAILED"),
            (f"localhost:{trusted}", "mismatch"),
            (f"127.0.0.1:{server.port}?ca=absent.pem", "no file .*absent.pem"),
        ]:
            with (
                connect(f"rediss://{place}", tmp_path) as store,
                pytest.raises(StoreUnavailable, match=cause),
            ):
                store.check()


def test_a_cluster_works_through_any_of_its_nodes(tmp_path):
    with ExitStack() as stack:
        nodes = [
            stack.enter_context(RedisServer(tmp_path / name, cluster_enabled="yes", hz=100))
            for name in "ab"
        ]
        clients = [stack.enter_context(node.client()) for node in nodes]
        for client, slots in zip(clients, [(0, 8191), (8192, 16383)], strict=True):
            client.execute_command("CLUSTER ADDSLOTSRANGE", *slots)
        bus = clients[1].config_get("cluster-port")["cluster-port"]
        clients[0].execute_command("CLUSTER MEET", "127.0.0.1", nodes[1].port, bus)
        until(lambda: all(c.cluster("info")["cluster_state"] == "ok" for c in clients))
        with connect(nodes[0].url) as first, connect(nodes[1].url) as second:
            use_everything(first)
            assert second.records() == first.records()
        assert sorted(client.dbsize() > 0 for client in clients) == [False, True]


def test_settings_that_lose_data_are_warned_of(tmp_path):
    risky = {"appendonly": "no", "maxmemory": "100mb", "maxmemory_policy": "allkeys-lru"}
    with RedisServer(tmp_path, **risky) as server, connect(server.url) as store:
        append_only, eviction = store.check()
    assert "appendonly yes" in append_only
    assert "noeviction" in eviction


def test_a_server_out_of_memory_refuses_writes_whole(redis_server):
    with connect(redis_server.url) as store, redis_server.client() as admin:
        store.put("ns", "old", 1, ttl=100)
        admin.config_set("maxmemory", 1)
        for write in (lambda: store.add(Draft("a", 1)), lambda: store.put("ns", "k", 1, ttl=9)):
            with pytest.raises(StoreUnavailable, match="maxmemory"):
                write()
        assert (store.tallies(), list(store.items("ns"))) == ([], ["old"])


def test_a_newer_format_is_left_alone(redis_server):
    with connect(redis_server.url) as store, redis_server.client() as admin:
        admin.hset("{seawall}:meta", "format", 2)
        with pytest.raises(StoreUnreadable, match="in format 2"):
            store.add(Draft("hold", 1))
        assert admin.keys() == ["{seawall}:meta"]


def test_the_layout_of_format_1_is_read(redis_server):
    with connect(redis_server.url) as store, redis_server.client() as admin:
        admin.hset("{seawall}:meta", mapping={"format": 1, "seq": 7, "unresolved": 1})
        admin.hset("{seawall}:records", "id", "7 later open 0 1000 2000 3000 0 v1")
        admin.hset("{seawall}:records:data", "id", '{"a":1}')
        admin.hset("{seawall}:records:tallies", "later open 0", 1)
        admin.zadd("{seawall}:records:groups", {f"later open 0 {7:016} id": 0})
        admin.zadd("{seawall}:records:due", {f"later {3000:016} {7:016} id": 0})
        admin.hset("{seawall}:values:ns", "key", f"{2**50} v2 [1, 2]")
        admin.zadd("{seawall}:expiry:ns", {"key": 2**50})
        admin.lpush("{seawall}:audit", '4000 "done"')
        assert [(r.id, r.seq, r.created, r.data) for r in store.records()] == [
            ("id", 7, 1, {"a": 1})
        ]
        assert [r.claims for r in store.claim("later", lease=10)] == [1]
        assert store.items("ns")["key"].value == [1, 2]
        assert [(entry.at, entry.data) for entry in store.trail()] == [(4, "done")]


def test_expiring_data_leaves_no_key_behind(redis_server):
    with connect(redis_server.url) as store, redis_server.client() as admin:
        store.put("ns", "key", 1, ttl=100)
        store.lease([Tickets("pool", 1, ["a"])], ttl=100)
        assert [key for key in admin.keys("*") if admin.ttl(key) < 0] == ["{seawall}:meta"]
