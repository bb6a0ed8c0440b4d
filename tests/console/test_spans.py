import asyncio

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from seawall import Seawall
from seawall.integrations import otel
from seawall.integrations.a2a import A2AClient
from seawall.integrations.mcp import MCPClient
from tests.engine.helpers import Backend, fail, hang, ok, start
from tests.gateway.harness import gateway
from tests.support.a2a import a2a_peer, echo
from tests.support.mcp import MODES, mcp_peer


def traced(**dependencies):
    wall, provider, exporter = (
        Seawall({"dependency": dependencies}),
        TracerProvider(),
        InMemorySpanExporter(),
    )
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    for _ in range(2):
        otel.instrument(wall, metrics=False, tracer_provider=provider)
    return wall, exporter.get_finished_spans


@pytest.mark.virtual
async def test_a_span_carries_attempts_and_the_outcome():
    wall, spans = traced(d={"idempotent": True, "peers": ["http://a.test/?key=SECRET"]})
    await wall["d"].call(Backend(ConnectionError))
    await wall["d"].attempt(fail, ValueError("SECRET"))
    retried, failed = spans()
    assert (retried.attributes["seawall.status"], retried.attributes["seawall.attempts"]) == (
        "ok",
        2,
    )
    assert [event.attributes["seawall.status"] for event in retried.events] == ["failed", "ok"]
    assert (failed.status.is_ok, failed.attributes["seawall.executed"]) == (False, "unknown")
    assert "SECRET" not in failed.to_json()


@pytest.mark.virtual
async def test_refusals_fallbacks_and_cancels():
    wall, spans = traced(d={"slots": 1, "wait": 0, "fallback": "spare"}, spare={})
    [task] = await start(wall["d"].call(hang))
    await wall["d"].call(ok)
    task.cancel()
    await asyncio.wait([task])
    fell_back, cancelled = spans()
    assert fell_back.attributes["seawall.fallback"] == "spare"
    assert (cancelled.attributes["seawall.status"], cancelled.status.is_ok) == ("cancelled", True)


@pytest.mark.virtual
async def test_a_streams_span_lasts_until_its_end():
    async def items():
        yield 1
        await asyncio.sleep(1)
        raise ConnectionError

    async def read():
        async for _ in wall["d"].stream(items):
            assert not spans()

    wall, spans = traced(d={})
    with pytest.raises(ConnectionError):
        await read()
    assert [span.attributes["seawall.status"] for span in spans()] == ["failed"]


def test_blocking_calls_nest_across_threads():
    wall, spans = traced()
    wall["outer"].call_sync(lambda: wall["inner"].call_sync(str))
    inner, outer = spans()
    assert inner.parent.span_id == outer.context.span_id
    assert not trace.get_current_span().is_recording()
    wall.close()


def trace_id(span):
    return trace.format_trace_id(span.context.trace_id)


async def test_trace_context_crosses_a2a_directly_and_through_the_gateway():
    async with (
        a2a_peer(echo) as peer,
        gateway({"g": {"protocol": "a2a", "peers": [peer.url]}}) as gw,
    ):
        for url in (peer.url, f"{gw.url}/a2a/g"):
            wall, spans = traced(d={"protocol": "a2a", "peers": [url]})
            async with wall:
                await A2AClient(wall, "d").call("hello")
            assert trace_id(spans()[-1]) in peer.jobs[-1].headers["traceparent"]


@pytest.mark.parametrize("mode", MODES)
async def test_trace_context_crosses_mcp_directly_and_through_the_gateway(mode):
    async with mcp_peer() as peer, gateway({"g": {"protocol": "mcp", "peers": [peer.url]}}) as gw:
        for url in (peer.url, f"{gw.url}/mcp/g"):
            wall, spans = traced(d={"protocol": "mcp", "peers": [url]})
            async with wall, MCPClient(wall, "d", mode=mode) as client:
                await client.call_tool("echo", {})
            assert trace_id(spans()[-1]) in peer.metas[-1]["traceparent"]
