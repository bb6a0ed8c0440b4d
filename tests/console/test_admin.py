"""The gateway's admin port."""

import asyncio
import socket

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from seawall._console.sources import RuntimeSource
from seawall._protocols.models.report import Usage
from seawall._services.fleet.wiring import join_group
from seawall.integrations.a2a import A2AClient
from tests.console.conftest import STORE, TOKEN
from tests.gateway.harness import NO_ROOTS, gateway
from tests.services.review.conftest import wait_until
from tests.support.a2a import a2a_peer, echo, fail

HOTELS = {"hotels": {"protocol": "a2a", "peers": ["http://127.0.0.1:1"], "slots": 4}}
ORDER = {"name": "hotels", "slots": 9}
BEARER = {"authorization": f"Bearer {TOKEN}"}


def client(gw):
    return httpx.AsyncClient(base_url=gw.admin_url, verify=NO_ROOTS, trust_env=False, timeout=30)


@pytest.fixture
async def gw():
    async with (
        gateway(HOTELS, {"admin": {"token": TOKEN}}, admin="127.0.0.1:0") as gw,
        client(gw) as gw.admin,
    ):
        yield gw


async def test_the_commands_work_with_no_store(gw, site, monkeypatch):
    def run(*words, status=0):
        return asyncio.to_thread(site.run, *words, "--admin", gw.admin_url, status=status)

    assert "hotels" in (await run("status")).output
    assert "token" in (await run("override", "hotels", "--slots", "9", status=2)).output
    monkeypatch.setenv("SEAWALL_ADMIN_TOKEN", TOKEN)
    await run("override", "hotels", "--slots", "9")
    assert gw.status("hotels").slots == 9
    assert "slots = 9" in (await run("why", "hotels")).output
    assert "slots = 9" in (await run("override", "--audit")).output
    assert "No dependency has a cell" in (await run("why", "--tenant", "a&b")).output


def test_an_admin_port_that_is_not_there(site):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        assert "can't reach" in site.run("status", "--admin", address, status=1).output
    assert "takes a URL" in site.run("status", "--admin", "ftp://", status=2).output


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 401),
        ({"authorization": b"Bearer wrong-\xff"}, 401),
        ({"cookie": f"token={TOKEN}"}, 401),
        (BEARER | {"origin": "http://other.test"}, 403),
        (BEARER | {"origin": "null"}, 403),
        (BEARER | {"sec-fetch-site": "same-site"}, 403),
        (BEARER | {"host": "rebound.test"}, 421),
    ],
)
async def test_actions_and_payloads_are_guarded(gw, headers, status):
    for method, path in (
        ("POST", "overrides"),
        ("POST", "review/x"),
        ("GET", "review/x"),
        ("GET", "audit"),
    ):
        response = await gw.admin.request(method, f"/api/{path}", json=ORDER, headers=headers)
        assert response.status_code == status
    assert gw.status("hotels").slots == 4


async def test_with_no_token_there_are_no_actions(gw):
    gw.reload(HOTELS, admin="127.0.0.1:0")
    for headers in BEARER, {"authorization": "Bearer"}:
        response = await gw.admin.post("/api/overrides", json=ORDER, headers=headers)
        assert (response.status_code, gw.status("hotels").slots) == (403, 4)


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b"[", 400),
        (b"[" * 9000, 400),
        (b'{"name":"hotels","slots":1e99}', 400),
        (b" " * 99_999, 413),
    ],
    ids=["broken", "deep", "range", "large"],
)
async def test_a_bad_body_is_named(gw, body, status):
    response = await gw.admin.post("/api/overrides", content=body, headers=BEARER)
    assert (response.status_code, list(response.json())) == (status, ["error"])


async def test_a_request_does_not_read_the_environment(gw, monkeypatch):
    monkeypatch.setenv("A_SECRET", "hunter2")
    response = await gw.admin.post(
        "/api/overrides", json=ORDER | {"reason": "${A_SECRET}"}, headers=BEARER
    )
    assert response.json()["reason"] == "${A_SECRET}"


async def test_metrics(gw):
    await gw.wall["hotels"].call(asyncio.sleep, 0)
    families = text_string_to_metric_families((await gw.admin.get("/metrics")).text)
    values = {(s.name, s.labels.get("status")): s.value for f in families for s in f.samples}
    assert (values["seawall_calls_total", "ok"], values["seawall_slots", None]) == (1, 4)


def test_metrics_add_up_a_gateways_own_workers_and_never_fall(site):
    walls = [site.wall(STORE + "[dependency.d]\nslots = 4") for _ in range(3)]
    for wall, group in zip(walls, ("ours", "ours", "another host"), strict=True):
        join_group(wall._runtime, group=group, members=2)
        wall._runtime.dep("d").usage.row(None, "m", is_named=True)[1].count(Usage(7), 0.5, False)
        wall["d"].call_sync(str)
    source = RuntimeSource(walls[0]._runtime)
    wait_until(lambda: site.part("d").get("counts", {}).get("outcomes") == {"ok": 3})
    part = source.gateway()[0]["d"]
    assert (part["counts"]["outcomes"], part["capacity"]) == ({"ok": 2}, 4)
    walls[1].close()
    parts, processes = source.gateway()
    assert (parts["d"]["counts"]["outcomes"], len(processes)) == ({"ok": 2}, 1)
    used = parts["d"]["models"][""]["m"]
    assert (used["tokens"]["input"], used["usd"]) == (14, 1.0)


def test_while_the_store_is_down_status_says_so_and_overrides_still_expire(site, redis_server):
    wall = site.wall(f'store = "{redis_server.url}"\n[dependency.d]\nslots = 4')
    source, states = RuntimeSource(wall._runtime), []
    wall.listen(lambda event: event.kind == "override" and states.append(event.state))
    site.run("override", "d", "--slots", "9", "--for", "2s")
    wait_until(lambda: states)
    redis_server.kill()
    wait_until(lambda: "The store is down" in str(source.report()["warnings"]))
    wait_until(lambda: wall.status()["d"].slots == 4)


async def test_a_held_input_is_replayed_to_its_agent_once_confirmed(tmp_path):
    async def picky(job):
        await (fail() if job.text == "poison" else echo)(job)

    root = {"store": f"sqlite:///{tmp_path}/seawall.db", "admin": {"token": TOKEN}}
    async with a2a_peer(picky) as peer:
        agent = {"agent": {"protocol": "a2a", "peers": [peer.url], "quarantine": True}}
        async with gateway(agent, root, admin="127.0.0.1:0") as gw, client(gw) as admin:
            caller = A2AClient(gw.wall, "agent")
            for text in ("poison", "fine") * 3:
                await caller.attempt(text)
            async with asyncio.timeout(30):
                while not (held := (await admin.get("/api/review")).json()["records"]):
                    await asyncio.sleep(0.02)
            peer.script, path = echo, f"/api/review/{held[0]['id']}"
            asked = await admin.post(path, json={"action": "replay"}, headers=BEARER)
            assert (asked.status_code, peer.started) == (409, 6)
            order = {"action": "replay", "confirmed": True}
            done = (await admin.post(path, json=order, headers=BEARER)).json()
            assert (done["state"], peer.jobs[-1].text) == ("released", "poison")
