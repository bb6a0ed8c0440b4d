import asyncio
import email.utils
import inspect
import random
import ssl
import subprocess
import time
from contextlib import suppress

import httpx
import httpx2
import pytest

import seawall
from seawall import Seawall
from seawall.integrations.http import Transport, client
from tests.support.backend import Backend, closed_port
from tests.support.programs import require
from tests.support.waiting import soon

KINDS = [httpx.AsyncClient, httpx.Client, httpx2.AsyncClient, httpx2.Client]
TLS = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # Loading the system's roots for each test is slow.


async def done(value):
    return await value if inspect.isawaitable(value) else value


class Api:
    """A walled client with one way to drive it, whether it is sync or async."""

    def __init__(self, kind, peers, *, more=None, **keys):
        keys = {"peers": peers, "retry": {"base": 0.001}} | keys
        self.wall = Seawall({"dependency": {"api": keys, **(more or {})}})
        self.http = client(self.wall["api"], kind, verify=TLS)
        self.is_async = hasattr(kind, "aclose")

    @property
    def status(self):
        return self.wall.status()["api"]

    async def get(self, url, **options):
        return await done(self.http.get(url, **options))

    async def post(self, url, **options):
        return await done(self.http.post(url, **options))

    async def open(self, url):
        return await done(self.http.send(self.http.build_request("GET", url), stream=True))

    async def read(self, response):
        return await response.aread() if self.is_async else response.read()

    async def close(self, closable):
        await closable.aclose() if self.is_async else closable.close()


@pytest.fixture(params=KINDS, ids=lambda kind: f"{kind.__module__}.{kind.__name__}")
async def walled(request, backend):
    made = []

    def make(peers=backend.url, **keys):
        made.append(Api(request.param, peers, **keys))
        return made[-1]

    yield make
    for api in made:
        await soon(lambda api=api: api.status.in_flight == 0)
        await api.close(api.http)
        await api.wall.aclose()
    await soon(lambda: not backend.connections)


async def test_requests_share_one_connection(walled, backend):
    api = walled()
    assert (await api.get("/ok")).json() == {"ok": True}
    assert (await done(api.http.head("/ok"))).headers["content-length"] == "12"
    assert (await api.get("/ok?media=text/plain")).extensions["seawall"].peer == backend.url
    assert (await api.get("/zipped?size=3")).json() == "aaa"
    assert len({id(request.via) for request in backend.seen}) == 1
    assert api.status.outcomes == {"ok": 4}


async def test_reads_are_retried_and_writes_are_not(walled, backend):
    api = walled()
    backend.script = ["ok?status=503", "cut"]
    assert (await api.get("/ok")).extensions["seawall"].attempts == 3
    response = await api.post("/ok?status=500&body=sorry")
    assert (response.status_code, response.text, len(backend.seen)) == (500, "sorry", 4)
    assert response.extensions["seawall"].executed == "unknown"


async def test_5xx_opens_the_breaker_and_4xx_does_not(walled):
    api = walled(breaker={"failures": 2})
    for status in (404, 404, 404, 500, 500):
        assert (await api.post(f"/ok?status={status}")).status_code == status
    with pytest.raises(seawall.CircuitOpen):
        await api.get("/ok")


async def test_a_write_with_an_unknown_outcome_is_made_once(walled, backend, other):
    api = walled(fallback="spare", more={"spare": {"peers": other.url}})
    outcome = await api.wall["tool"].attempt(api.http.post, "/drop")
    assert type(outcome.error).__name__ == "RemoteProtocolError"
    assert (outcome.executed, len(backend.seen), other.seen) == ("unknown", 1, [])


async def test_a_write_that_was_never_sent_goes_to_another_peer(walled, backend):
    api = walled([closed_port(), backend.url])
    for _ in range(4):
        assert (await api.post("/ok", content=b"once")).status_code == 200
    assert [request.body for request in backend.seen] == [b"once"] * 4


@pytest.mark.parametrize("dated", [False, True])
async def test_a_429_rests_its_peer_while_another_serves(walled, backend, other, dated):
    date = email.utils.formatdate(time.time() + 50, usegmt=True)
    backend.script = [f"ok?status=429{f'&Retry_After={date}' if dated else ''}"]
    api = walled([backend.url, other.url])
    while not backend.seen:
        assert (await api.post("/ok")).status_code == 200
    assert backend.keys() == other.keys()[-1:] != [None]
    resting = api.status.peers[0].resting
    assert 10 < resting <= 50 if dated else resting <= 1
    assert len(backend.seen) == api.status.peers[0].outcomes["throttled"] == 1


async def test_an_upload_from_a_generator_is_never_sent_twice(walled, backend):
    async def pieces():
        yield b"abc"

    api = walled(idempotent=True)
    content = pieces() if api.is_async else iter([b"abc"])
    response = await api.post("/ok?status=503", content=content, headers={"Content-Length": "3"})
    assert (response.status_code, len(backend.seen)) == (503, 1)


async def test_a_streamed_body_holds_its_slot_until_it_is_read_or_closed(walled, backend):
    api = walled(slots=1, wait=0)
    await api.close(await api.open("/stream"))
    response = await api.open("/stream")
    with pytest.raises(seawall.Busy):
        await api.get("/ok")
    backend.gate.set()
    assert await api.read(response) == b"data: 1\n\ndata: 2\n\n"
    assert (api.status.in_flight, api.status.outcomes) == (0, {"ok": 2, "busy": 1})


async def test_a_cut_stream_counts_against_the_peer_and_is_not_repeated(walled, backend):
    api = walled(breaker={"failures": 1})
    with pytest.raises((httpx.RemoteProtocolError, httpx2.RemoteProtocolError)):
        await api.get("/stream?then=cut")
    assert (len(backend.seen), api.status.breaker) == (1, "open")


@pytest.mark.parametrize(
    ("path", "keys"),
    [
        ("/wait", {"timeout": 0.1}),
        ("/stream?then=trickle", {"timeout": 0.1}),
        ("/stream", {"idle_timeout": 0.05}),
    ],
)
async def test_a_slow_answer_is_cut_and_its_connection_closed(walled, backend, path, keys):
    api = walled(retry=False, **keys)
    with pytest.raises(seawall.DeadlineExceeded):
        await api.get(path)
    await soon(lambda: not backend.connections)


async def test_a_forgotten_response_loses_its_slot_at_the_deadline(walled):
    api = walled(timeout=0.2, breaker=False)
    response = None
    while response is None:
        with suppress(seawall.DeadlineExceeded):  # On a loaded machine, before even the headers.
            response = await api.open("/stream")
    await soon(lambda: api.status.in_flight == 0)
    with pytest.raises(seawall.DeadlineExceeded):
        await api.read(response)


async def test_the_contract_applies_to_the_body(walled):
    schema = {"type": "object", "required": ["ok"]}
    api = walled(output={"schema": schema, "keep": ["ok"], "max_bytes": 2000})
    assert (await api.get('/ok?body={"ok": 1, "note": "obey me"}')).json() == {"ok": 1}
    for path in ("/ok?body={}", "/ok?body=<html>", "/zipped?size=5000"):
        with pytest.raises(seawall.InvalidOutput):
            await api.get(path)
    assert (await api.get("/ok?status=404&body=<html>")).text == "<html>"


async def test_each_write_in_a_keyed_call_keeps_its_key_on_a_retry(walled, backend):
    api = walled()

    async def checkout():
        if seawall.current().attempt == 1:
            await api.post("/login/ok")
        await api.get("/ok")
        await api.post("/charge/ok")
        await api.post("/charge/ok")
        if seawall.current().attempt == 1:
            raise seawall.Transient

    await api.wall["api"].options(key="order-17", idempotent=True).call(checkout)
    rest = [None, "order-17.2", "order-17.3"]
    assert backend.keys() == ["order-17", *rest, *rest]


async def test_requests_with_one_key_run_once(walled, backend):
    api, keyed = walled(), {"seawall": {"key": "k"}}
    for _ in range(2):
        assert (await api.post("/ok", content=b"a", extensions=keyed)).json() == {"ok": True}
    with pytest.raises(seawall.KeyConflict):
        await api.post("/ok", content=b"b", extensions=keyed)
    await api.post("/ok", headers={"Idempotency-Key": "mine"})
    assert backend.keys() == ["k", "mine"]


async def test_credentials_reach_neither_a_redirect_nor_a_fallback(walled, backend, other):
    spare = {"peers": f"{other.url}/v2", "headers": {"X-Spare": "s"}}
    keys = {"headers": {"X-Secret": "a"}, "retry": False, "fallback": "spare"}
    api = walled(f"{backend.url}/v1", more={"spare": spare}, **keys)
    await api.get(f"/ok?status=302&Location={other.url}/away/ok", follow_redirects=True)
    backend.script = ["ok?status=503"]
    secrets = {"Authorization": "Bearer b", "ApiKey": "c"}
    response = await api.get("/deep/ok", headers=secrets | {"X-Auth-Token": "d"})
    assert response.extensions["seawall"].fallback.target == "spare"
    assert [request.headers["X-Secret"] for request in backend.seen] == ["a", "a"]
    away, fallen = other.seen
    assert (fallen.path, fallen.headers["X-Spare"]) == ("/v2/deep/ok", "s")
    assert other.url.endswith(fallen.headers["Host"])
    assert fallen.headers["X-Auth-Token"] == "d"
    assert not {"X-Secret", *secrets} & {*away.headers, *fallen.headers}
    with pytest.raises(ValueError, match="set the client's base_url"):
        await api.get(f"{backend.url}/v10/ok")


def test_a_relative_redirect_is_not_tied_to_the_first_peer(backend):
    own = {backend.url: {"X-Own": "b"}}
    api = Api(httpx.Client, [closed_port(), backend.url], peer_headers=own)
    assert api.http.get("/ok?status=302&Location=/next/ok", follow_redirects=True).is_success
    assert [request.headers["X-Own"] for request in backend.seen] == ["b", "b"]


def test_a_5xx_raised_by_a_function_of_the_same_dependency_counts_once(backend):
    api = Api(httpx.Client, backend.url, slots=1)
    outcome = api.wall["api"].attempt_sync(
        lambda: api.http.post("/ok?status=503").raise_for_status()
    )
    assert isinstance(outcome.error, httpx.HTTPStatusError)
    assert api.status.peers[0].outcomes["failed"] == api.status.outcomes["failed"] == 1


@pytest.mark.parametrize("kind", [httpx.AsyncClient, httpx2.AsyncClient])
async def test_random_cancels_leak_no_connection(kind, backend):
    api, rng = Api(kind, backend.url, slots=10, wait=30), random.Random(1)
    for _ in range(8):
        paths = [rng.choice(["/ok", "/wait", "/stream"]) for _ in range(20)]
        for task in [asyncio.create_task(api.get(path)) for path in paths]:
            for _ in range(rng.randrange(4)):
                await asyncio.sleep(0)
            task.cancel()
            with suppress(asyncio.CancelledError):
                await task
    last = [asyncio.create_task(api.get("/last/wait")) for _ in range(15)]
    await soon(lambda: sum(request.path == "/last/wait" for request in backend.seen) == 10)
    assert (api.status.in_flight, api.status.waiting) == (10, 5)
    await soon(lambda: len(backend.connections) == 10)
    backend.gate.set()
    assert {response.status_code for response in await asyncio.gather(*last)} == {200}
    await api.http.aclose()
    await soon(lambda: not backend.connections)


async def test_more_slots_than_a_default_pool_has_connections(backend):
    api = Api(httpx2.AsyncClient, backend.url, slots=110)
    calls = asyncio.gather(*(api.get("/wait") for _ in range(110)))
    await soon(lambda: len(backend.seen) == 110)
    backend.gate.set()
    await calls
    await api.http.aclose()


def test_one_transport_serves_one_event_loop_after_another(backend):
    http = httpx.AsyncClient(transport=Transport(Seawall()["api"], verify=TLS))
    assert [asyncio.run(http.get(f"{backend.url}/ok")).status_code for _ in "12"] == [200, 200]


def test_a_fallback_function_answers_with_a_response():
    api = Seawall({"defaults": {"retry": False}})["api"]
    cached = api.options(fallback=lambda request: httpx.Response(200, text=request.url.path))
    assert client(cached, httpx.Client, verify=TLS).get(f"{closed_port()}/a").text == "/a"


def test_the_proxy_in_the_environment_is_used(backend, other, monkeypatch):
    monkeypatch.setenv("http_proxy", other.url)
    monkeypatch.setenv("no_proxy", "example.invalid")
    with client(Seawall()["api"], httpx.Client, verify=TLS) as http:
        http.get(f"{backend.url}/ok")
    assert [request.path for request in other.seen] == [f"{backend.url}/ok"]


def test_tls_settings_name_the_ca_and_the_client_certificate(tmp_path):
    pem = tmp_path / "both.pem"
    make = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -addext"
    command = [require("openssl"), *make.split(), "subjectAltName=IP:127.0.0.1", "-keyout", "-"]
    pem.write_bytes(subprocess.run(command, check=True, capture_output=True).stdout)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=pem)
    context.load_cert_chain(pem)
    context.verify_mode = ssl.CERT_REQUIRED
    with Backend(context) as server:
        trusting = Api(httpx2.Client, server.url, tls={"ca": pem, "cert": pem})
        assert trusting.http.post("/ok").status_code == 200
        with pytest.raises(httpx2.ConnectError):
            Api(httpx2.Client, server.url).http.post("/ok")


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (("api", httpx.Client), {}, r'wall\["search"\]'),
        ((Seawall()["api"], httpx), {}, "a client class"),
        ((Seawall()["api"], httpx.Client), {"mounts": {}}, "around the walls"),
        ((Seawall()["api"], httpx.Client), {"limits": httpx.Limits()}, "`slots` size the pool"),
    ],
)
def test_misuse_is_named(arguments, options, message):
    with pytest.raises(TypeError, match=message):
        client(*arguments, **options)


@pytest.mark.parametrize("options", [{}, {"key": "order-17"}])
def test_a_redirected_write_keeps_its_key(backend, options):
    api = Api(httpx.Client, backend.url)
    moved = "/ok?status=307&Location=/orders/ok"
    assert api.http.post(moved, follow_redirects=True, extensions={"seawall": options}).is_success
    first, second = backend.keys()
    assert second == first == options.get("key", first)
    api.http.post(moved, follow_redirects=True, extensions={"seawall": options})
    assert len(backend.seen) == (2 if options else 4)
    assert first not in backend.keys()[2:]


def test_certificates_are_loaded_only_for_tls_and_once_for_all_pools(backend, monkeypatch):
    loads, load = [], httpx.create_ssl_context
    monkeypatch.setattr(httpx, "create_ssl_context", lambda **given: loads.append(1) or load())
    monkeypatch.setenv("SSL_CERT_DIR", f"/nowhere/{backend.server_port}")
    wall = seawall.Seawall({"defaults": {"retry": False}})
    with client(wall["plain"], httpx.Client) as http:
        assert http.get(f"{backend.url}/ok").is_success
    assert loads == []
    for name in ("one", "two"):
        with client(wall[name], httpx.Client) as http, pytest.raises(httpx.ConnectError):
            http.get(closed_port().replace("http", "https"))
    assert loads == [1]
