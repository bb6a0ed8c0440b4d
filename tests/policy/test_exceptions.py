"""The exception table, against errors that real clients raise over real sockets."""

import asyncio
import json
import sqlite3
import ssl
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import aiohttp
import anthropic
import grpc
import httpx
import httpx2
import openai
import pytest
import requests
from google import genai
from google.api_core import exceptions as google_errors
from pydantic_ai.exceptions import ModelAPIError, ModelHTTPError, ModelRetry

from seawall import Seawall
from seawall._policy.exceptions import failure_of, failure_of_send, is_named
from seawall._policy.faults import Fault
from tests.integrations.http.test_client import TLS
from tests.support.backend import closed_port


def with_aiohttp(url, timeout):
    async def get():
        limit = aiohttp.ClientTimeout(sock_read=timeout)
        async with aiohttp.ClientSession(timeout=limit) as session, session.post(url) as response:
            response.raise_for_status()
            await response.read()

    asyncio.run(get())


def with_sdk(kind):
    def get(url, timeout):
        with kind(api_key="k", base_url=url, http_client=httpx2.Client(verify=TLS)) as sdk:
            sdk.with_options(max_retries=0, timeout=timeout).post(url, cast_to=object)

    return get


def with_urllib(url, timeout):
    with urllib.request.urlopen(url, timeout=timeout) as response:
        response.read()


CLIENTS = {
    "httpx": lambda url, timeout: httpx.get(url, timeout=timeout, verify=TLS).raise_for_status(),
    "httpx2": lambda url, timeout: httpx2.get(url, timeout=timeout, verify=TLS).raise_for_status(),
    "requests": lambda url, timeout: requests.get(url, timeout=timeout).raise_for_status(),
    "aiohttp": with_aiohttp,
    "urllib": with_urllib,
    "openai": with_sdk(openai.OpenAI),
    "anthropic": with_sdk(anthropic.Anthropic),
}
CASES = {
    "{closed}/ok": Fault.NOT_SENT,
    "{not_tls}/ok": Fault.NOT_SENT,
    "{url}/wait": Fault.TRANSIENT,
    "{url}/drop": Fault.TRANSIENT,
    "{url}/reset": Fault.TRANSIENT,
    "{url}/cut": Fault.TRANSIENT,
    "{url}/stream?then=cut": Fault.TRANSIENT,
    "{url}/ok?status=500": Fault.TRANSIENT,
    "{url}/ok?status=503": Fault.GATEWAY,
    "{url}/ok?status=404": Fault.CALLER,
    "{url}/ok?status=429&Retry_After=7": Fault.THROTTLED,
}


def error_from(get, url, timeout):
    try:
        get(url, timeout)
    except Exception as error:
        return error
    raise AssertionError(f"{url} did not fail")


@pytest.mark.parametrize("name", CLIENTS)
def test_http_clients(name, backend):
    places = {"url": backend.url, "not_tls": backend.url.replace("http", "https")}
    found = {}
    for case in CASES:
        url = case.format(closed=closed_port(), **places)
        error = error_from(CLIENTS[name], url, 0.1 if "wait" in case else 30)
        failure = failure_of(error)
        found[case] = failure.fault
        assert (failure.executed, failure.error) == ("unknown", error)
        assert "127.0.0.1" not in failure.reason
        assert failure.retry_after == (7 if "429" in case else None)
        nothing_ran = failure.fault in (Fault.NOT_SENT, Fault.THROTTLED)
        assert (failure_of_send(error).executed == "no") == nothing_ran
    assert found == CASES


@pytest.mark.parametrize("name", sorted(CLIENTS.keys() - {"urllib"}))
def test_a_corrupt_encoding_is_invalid_output(name, backend):
    error = error_from(CLIENTS[name], f"{backend.url}/ok?Content_Encoding=gzip", 30)
    assert failure_of(error).fault is Fault.INVALID_OUTPUT


@pytest.fixture(scope="module")
def grpc_address():
    def abort(code, context):
        context.abort(grpc.StatusCode[code.decode()], "words of the peer")

    handlers = {"Abort": grpc.unary_unary_rpc_method_handler(abort)}
    server = grpc.server(
        ThreadPoolExecutor(1), [grpc.method_handlers_generic_handler("t", handlers)]
    )
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    yield f"127.0.0.1:{port}"
    server.stop(0).wait()


@pytest.mark.parametrize(
    ("code", "fault"),
    [
        ("", Fault.NOT_SENT),
        ("UNAVAILABLE", Fault.GATEWAY),
        ("RESOURCE_EXHAUSTED", Fault.THROTTLED),
        ("INTERNAL", Fault.TRANSIENT),
        ("DEADLINE_EXCEEDED", Fault.TRANSIENT),
        ("INVALID_ARGUMENT", Fault.CALLER),
    ],
)
async def test_grpc(grpc_address, code, fault):
    address = grpc_address if code else closed_port().removeprefix("http://")
    with grpc.insecure_channel(address) as channel, pytest.raises(grpc.RpcError) as blocking:
        channel.unary_unary("/t/Abort")(code.encode())
    async with grpc.aio.insecure_channel(address) as channel:
        with pytest.raises(grpc.RpcError) as awaited:
            await channel.unary_unary("/t/Abort")(code.encode())
    for failure in (failure_of(blocking.value), failure_of(awaited.value)):
        assert (failure.fault, failure.reason) == (fault, f"gRPC {code or 'UNAVAILABLE'}")


BY_STATUS = {400: Fault.CALLER, 429: Fault.THROTTLED, 500: Fault.TRANSIENT, 503: Fault.GATEWAY}


@pytest.mark.parametrize("status", BY_STATUS)
def test_google_genai(status, backend):
    body = json.dumps({"error": {"code": status, "status": "NAMED", "message": "m"}})
    backend.script = [f"ok?status={status}&Retry_After=7&body={body}"]
    options = {"base_url": backend.url, "client_args": {"verify": TLS}}
    sdk = genai.Client(api_key="k", vertexai=False, http_options=options)
    with sdk, pytest.raises(genai.errors.APIError) as raised:
        sdk.models.generate_content(model="m", contents="hello")
    failure = failure_of(raised.value)
    assert (failure.fault, failure.retry_after) == (BY_STATUS[status], 7)
    assert "NAMED" in failure.body_codes


@pytest.mark.parametrize("status", BY_STATUS)
@pytest.mark.parametrize(
    "make",
    [
        lambda status: genai.errors.APIError(status, {}),
        lambda status: google_errors.from_http_status(status, "m"),
        lambda status: ModelHTTPError(status, "m"),
        lambda status: type("OtherSdkError", (Exception,), {"status_code": status})(),
    ],
    ids=["google-genai", "google-api-core", "pydantic-ai", "any status_code"],
)
def test_an_error_that_carries_a_status_and_no_response(make, status):
    assert failure_of(make(status)).fault is BY_STATUS[status]


def test_pydantic_ais_headers_and_body_are_read():
    error = ModelHTTPError(429, "m", {"code": "no_credit"}, headers={"Retry-After-Ms": "2500"})
    assert (failure_of(error).retry_after, failure_of(error).body_codes) == (2.5, ("no_credit",))
    assert failure_of(ModelHTTPError(429, "m", retry_after=3)).retry_after == 3


@pytest.mark.parametrize(
    "members", [{"code": 404}, {"status": 404}, {"status_code": "404"}, {"headers": 7}]
)
def test_a_number_that_may_mean_anything_is_no_status(members):
    assert failure_of(type("AppError", (Exception,), members)()).fault is Fault.CRASHED


def test_a_message_for_the_model_is_not_judged_by_its_cause():
    error = ModelRetry("try again")
    error.__cause__ = ModelHTTPError(503, "m")
    assert failure_of(error).fault is Fault.TOOL_ERROR


@pytest.mark.parametrize(
    ("statement", "values", "breaker"),
    [
        ("insert into t values (?)", (1,), "closed"),
        ("insert into t values (?)", (2, 3), "closed"),
        ("attach '/no/such/folder/db' as other", (), "open"),
    ],
    ids=["duplicate key", "too many parameters", "the database's own trouble"],
)
def test_a_bad_statement_does_not_open_the_breaker(statement, values, breaker):
    config = {"defaults": {"isolation": "inline", "quarantine": False}}
    with Seawall(config) as wall, closing(sqlite3.connect(":memory:")) as db:
        db.executescript("create table t (n primary key); insert into t values (1)")
        for _ in range(6):
            assert not wall["db"].attempt_sync(db.execute, statement, values).ok
        assert wall.status()["db"].breaker == breaker


def caused(error, cause):
    error.__cause__ = cause
    return error


def raised(error):
    try:
        raise error
    except Exception:
        return error


def an_error(name="AppError", **members):
    return type(name, (Exception,), members)()


@pytest.mark.parametrize(
    ("error", "fault"),
    [
        (ExceptionGroup("", [ConnectionError()]), Fault.TRANSIENT),
        (ExceptionGroup("", [ConnectionRefusedError(), ValueError()]), Fault.CRASHED),
        (type("MyRetry", (ModelRetry,), {})("again"), Fault.TOOL_ERROR),
        (raised(ssl.SSLError("after the handshake")), Fault.CRASHED),
        (an_error(sqlstate="23505"), Fault.CALLER),
        (an_error(sqlstate="57P01"), Fault.CRASHED),
        (an_error("DataError"), Fault.CRASHED),
        (an_error(status=503, headers={"a": "b"}), Fault.GATEWAY),
        (an_error(status_code=408), Fault.TRANSIENT),
        (an_error(status_code=1006), Fault.CRASHED),
        (aiohttp.ClientResponseError(None, (), status=404), Fault.CALLER),
        (caused(ModelAPIError("m", ""), httpx.ConnectError("")), Fault.NOT_SENT),
        (caused(ModelAPIError("m", ""), httpx.ReadError("")), Fault.TRANSIENT),
        (caused(ModelAPIError("m", ""), an_error(status_code=429)), Fault.THROTTLED),
        (caused(ValueError(), httpx.ConnectError("")), Fault.CRASHED),
        (httpx.TooManyRedirects(""), Fault.CRASHED),
    ],
    ids=lambda value: getattr(value, "name", type(value).__name__),
)
def test_an_error_is_judged_by_what_it_wraps_or_carries_and_not_by_a_likeness(error, fault):
    assert failure_of(error).fault is fault


@pytest.mark.parametrize(
    "name", ["ValueError", "json.JSONDecodeError", "json.decoder.JSONDecodeError"]
)
def test_a_type_to_ignore_may_be_named_by_a_base_its_package_or_its_module(name):
    assert is_named(json.JSONDecodeError("", "", 0), (name,))
    assert not is_named(KeyError(), (name,))
