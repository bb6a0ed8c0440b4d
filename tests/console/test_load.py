"""What status, `why` and the metrics say of limits, rates, priorities and narrow breakers."""

import asyncio
import io

import pytest
from prometheus_client import CollectorRegistry, generate_latest
from rich.console import Console

import seawall
from seawall._config.limits import parse_rates
from seawall._console import text
from seawall._console.placement import placement
from seawall._console.report import report
from seawall._engine.api import Override, current_attempt
from seawall._policy.faults import Fault, refusal
from seawall._services.monitoring import load, watch
from seawall._services.monitoring.merging import merged
from seawall._services.monitoring.packing import pack, unpack
from seawall.integrations import prometheus
from tests.console.test_causes import Watched, fleet
from tests.engine.helpers import fail, ok, start
from tests.engine.test_overload import Workers
from tests.engine.test_overload import offer as overload
from tests.engine.test_pacing import Provider, offer
from tests.engine.test_rates import call

pytestmark = pytest.mark.virtual


def printed(renderable):
    console = Console(file=io.StringIO(), width=300)
    console.print(renderable)
    return " ".join(console.file.getvalue().split())


def screens(d):
    """`status` and `why`, after the way through a store."""
    whole = report([unpack(pack(d.recorder.take()))], watch.blank(), 0, [], None)
    return printed(text.status(whole)), printed(text.why(whole, whole["dependencies"]))


def metric(d, name, **labels):
    stop = prometheus.register(d.wall, registry := CollectorRegistry())
    assert b"acme" not in generate_latest(registry)
    value = registry.get_sample_value(f"seawall_{name}", {"dependency": "d", **labels})
    stop()
    return value


async def test_the_limit_in_force():
    d = Watched()
    await overload(d.wall, Workers(4), 12, 40)
    limit, (status, why) = d.wall.status()["d"].limit, screens(d)
    assert (d.verdict, metric(d, "limit")) == (("degraded", "overloaded"), limit)
    assert f"0/{limit} of 64" in status
    assert f"Limit {limit} calls at once, learned under overload" in why
    assert metric(d, "limit_refusals_total", limit="limit") > 100


async def test_workers_limits_add_up_within_the_slots_that_they_share():
    workers = [Watched() for _ in range(3)]
    for worker in workers[:2]:
        worker.wall._runtime.dep("d").override(Override(limit=5))
        await call(worker.wall)
    snapshots = [worker.recorder.take() for worker in workers]
    assert merged(snapshots)["d"]["limit"] == 5 + 5 + 64
    for snapshot in snapshots:
        snapshot["process"]["group"] = "one gateway"
    assert [merged(snapshots)["d"][key] for key in ("limit", "capacity")] == [10, 64]


async def test_a_pinned_limit_is_not_mistaken_for_too_few_slots():
    d = Watched(timeout=1)
    d.wall._runtime.dep("d").override(Override(limit=1))
    await d.load(10, asyncio.sleep, 0.5)
    assert d.verdict == ("degraded", "pinned")
    assert "--limit N" in d.part["remedy"]


async def test_a_rate_and_its_use():
    d = Watched(rate=["20/min", "1000/day"], timeout=5)
    await d.load(5, ok)
    assert d.verdict == ("degraded", "rate_limit")
    assert "Rate 20 of 20/min are used Rate 20 of 1000/day are used" in screens(d)[1]
    assert "Shed 30 of normal priority at its rate" in screens(d)[1]
    assert [metric(d, name, period="86400s") for name in ("rate_limit", "rate_limit_used")] == [
        1000,
        20,
    ]
    d.wall._runtime.dep("d").override(Override(rate=parse_rates("10/min")))
    assert "change the override" in d.part["remedy"]


async def test_calls_that_wait_for_a_rate_are_shown_and_are_no_trouble():
    d = Watched(rate="2/min", timeout=600)
    calls = await start(*(call(d.wall, priority=p) for p in (None, None, None, "low", "low")))
    status, why = screens(d)
    assert (d.verdict, metric(d, "waiting_held")) == (("healthy", ""), 3)
    assert "3 calls waited for a turn in the last 1 s, under its rate of 2/min." in status
    assert "Waiting 1 normal, 2 low" in why
    await asyncio.gather(*calls)


async def test_shedding_a_batch_spends_no_error_budget():
    d = Watched(rate="10/s")
    normal, low = await asyncio.gather(
        offer(d.wall, ok, 2, 10, seconds=2), offer(d.wall, ok, 40, 10, priority="low", seconds=2)
    )
    shed = low.count(False)
    assert (all(normal), d.verdict, metric(d, "errors_total")) == (True, ("healthy", ""), 0)
    assert [metric(d, "shed_total", priority=p) for p in ("normal", "low")] == [0, shed]
    assert f"{shed} calls of low priority were shed in the last 12 s, and none" in screens(d)[0]


async def test_a_tenants_spent_budget_does_not_hide_other_errors():
    d = Watched()
    await call(d.wall, fail)
    d.wall._runtime.dep("d").count_failure(refusal(Fault.BUDGET, "spent", tenant_only=True))
    assert metric(d, "errors_total") == 1


@pytest.mark.parametrize("source", ["429s", "headers"])
async def test_a_learned_pace(source):
    d = Watched()
    await offer(
        d.wall, Provider(40, 10, tells=source == "headers"), 10, 25, priority="low", seconds=2
    )
    ((pace,),) = [d.part["paces"]]
    assert (pace["tenant"], pace["skill"], pace["source"]) == (None, None, source)
    assert 3 < metric(d, "learned_pace") == pace["rate"] < 5
    assert f"/min for all calls, learned from its {source}" in screens(d)[1]
    d.wall._runtime.dep("d").override(Override(rate=()))
    assert not d.part["paces"]
    outs = await asyncio.gather(*(call(d.wall, priority="low", seconds=0.1) for _ in range(20)))
    assert all(out.ok for out in outs)


@pytest.mark.parametrize(
    ("settings", "remedy"), [({}, "state its quota as `rate`"), ({"rate": "9/s"}, "lower `rate`")]
)
async def test_the_remedy_for_429s_depends_on_whether_a_rate_is_stated(settings, remedy):
    d = Watched(**settings)
    await offer(d.wall, Provider(40, 10), 20, 14, seconds=1)
    assert d.verdict == ("degraded", "throttled")
    assert remedy in d.part["remedy"]


async def two_tenants(d, trouble, seconds=10):
    await asyncio.gather(
        offer(d.wall, ok, 5, seconds, tenant="zenith"),
        offer(d.wall, trouble, 5, seconds, tenant="acme"),
    )


@pytest.mark.parametrize(("mode", "verb"), [("enforce", "is"), ("observe", "would be")])
async def test_one_tenants_breaker(mode, verb):
    d = Watched(mode=mode, tenant={"acme": {"priority": "high", "rate": "100/min"}})
    await two_tenants(d, fail)
    assert [finding["cause"] for finding in d.part["findings"]] == ["partly_failing"]
    assert f"{verb} open for tenant acme alone" in d.part["evidence"]
    assert "--tenant" in d.part["remedy"]
    assert metric(d, "scoped", kind="breaker") == 1
    shown = printed(text.tenant("acme", placement(d.wall._runtime.config, fleet(d), "acme")))
    assert "Priority high, with a weight of 1 Rate 5 of 100/min are used Breaker open for" in shown


async def test_one_tenants_breaker_does_not_hide_the_failures_of_others():
    d = Watched()
    await two_tenants(d, fail)
    for n in range(80):
        await call(d.wall, ok if n % 4 else fail, "zenith")
    assert [finding["cause"] for finding in d.part["findings"]] == ["failing", "partly_failing"]


async def throttle():
    raise seawall.RateLimited(retry_after=1)


async def test_one_tenants_rests_are_named_after_they_have_ended():
    d = Watched()
    await two_tenants(d, throttle)
    await asyncio.sleep(2)
    await call(d.wall, tenant="acme")
    assert [finding["cause"] for finding in d.part["findings"]] == ["partly_throttled"]
    assert "it rate limits tenant acme" in d.part["evidence"]
    assert "per_tenant.rate" in d.part["remedy"]
    await d.load(70, ok, rate=1)
    assert (d.verdict, d.part["scopes"]) == (("healthy", ""), [])


async def test_a_replica_that_rate_limits_everyone_points_to_no_tenant():
    async def work():
        await (throttle() if current_attempt().peer.url == "http://b" else ok())

    d = Watched(peers=["http://a", "http://b"], retry=False)
    for number in range(200):
        await call(d.wall, work, f"tenant-{number % 5}")
        await asyncio.sleep(0.1)
    assert any(row["kind"] == "rest" for row in d.part["scopes"])
    assert [(one["cause"], one["peers"]) for one in d.part["findings"]] == [
        ("throttled", ["http://b"])
    ]


async def test_a_skills_rest_in_a_program_without_tenants_is_an_error():
    d = Watched()
    await asyncio.gather(d.load(10, ok, skill="read"), d.load(10, throttle, skill="write"))
    assert d.verdict == ("degraded", "partly_throttled")
    assert "it rate limits skill write" in d.part["evidence"]
    recent = d.part["recent"]
    assert (
        metric(d, "errors_total") == recent["outcomes"]["throttled"] > recent["faults"]["throttled"]
    )
    assert not recent["capped"]


async def test_many_tenants_make_short_lists():
    d = Watched(per_tenant={"rate": "5/min"})
    for n in range(100):
        await call(d.wall, tenant="zenith" + str(n))
        await call(d.wall, lambda: fail(seawall.RateLimited(retry_after=30)), f"t{n}")
        await asyncio.sleep(0.01)
    assert [len(d.part[key]) for key in ("scopes", "tenant_rates")] == [load.MAX_ROWS] * 2
    assert "and 97 more" in d.part["evidence"]
