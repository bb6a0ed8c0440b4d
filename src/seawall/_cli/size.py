"""`seawall size`: slots from a rate and latencies."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from seawall._cli.common import (
    UsageProblem,
    config_option,
    duration,
    json_option,
    print_json,
    was_given,
)
from seawall._cli.live import admin_option, reached, running
from seawall._config.dependency import DependencySettings
from seawall._config.limits import Rate, parse_rates
from seawall._config.pools import partitions_of
from seawall._config.problems import nearest
from seawall._config.reader import load_config
from seawall._console.traffic import Traffic, traffic
from seawall._content.quoting import printable
from seawall._policy.sizing import HEADROOM, Demand, Latency, peak_under, slots_for
from seawall._sim.scenario import parse_rate

#: Healthy traffic should be refused more rarely than this.
RARELY = 0.001
_MOST_SLOTS = 100_000
_COUNT = click.IntRange(1, _MOST_SLOTS)


@click.command()
@click.argument("name", required=False)
@click.option("--observed", is_flag=True, help="Take NAME's traffic from the running processes.")
@click.option("--rate", type=parse_rate, metavar="RATE", help="Peak calls, as 4 or 90/min.")
@click.option("--latency", type=duration, metavar="TIME", help="The median latency.")
@click.option("--p99", type=duration, metavar="TIME", help="The 99th percentile of latency.")
@click.option("--headroom", type=click.FloatRange(1, 100), default=HEADROOM, show_default=True)
@click.option("--peers", type=_COUNT, help="Replicas that share the calls.")
@click.option("--slots", type=_COUNT, help="Also give the busy rate with this many on each peer.")
@click.option("--wait", type=duration, metavar="TIME", help="How long a call may wait for a slot.")
@click.option("--workers", type=_COUNT, help="Calls that each peer can work on at once.")
@click.option(
    "--rate-limit",
    "rate_limits",
    multiple=True,
    metavar="RATE",
    help="The dependency's `rate`, such as 600/min. May be repeated.",
)
@admin_option
@config_option
@json_option
def command(
    name: str | None,
    observed: bool,
    rate: float | None,
    latency: float | None,
    p99: float | None,
    headroom: float,
    peers: int | None,
    slots: int | None,
    wait: float | None,
    workers: int | None,
    rate_limits: tuple[str, ...],
    admin: str | None,
    config: Path,
    as_json: bool,
) -> None:
    """Work out slots from a rate and latencies.

    Slots are peak rate × p99 × headroom, and at least 2. The busy rate is the share of healthy,
    randomly arriving calls that would still be refused. With NAME, that dependency's peers, slots,
    wait, queue, rate and adaptive limit are read from the config.
    """
    if observed or admin:
        seen = _observed(name, config, admin)
        rate, peers = rate or seen.rate, peers or len(seen.part["peers"])
        latency = min(seen.median, seen.p99 if p99 is None else p99) if latency is None else latency
        p99 = max(seen.p99, latency) if p99 is None else p99
        keys = ("slots", "wait", "queue", "adaptive")
        stated = {key: seen.part[key] for key in keys if key in seen.part}
        settings = DependencySettings(**stated, rate=seen.part.get("stated_rate", ()))
    elif rate is None:
        raise UsageProblem("give --rate, or a NAME with --observed")
    else:
        settings = _settings(name, config)
    try:
        rates = parse_rates(rate_limits) or settings.rate
    except ValueError as error:
        raise UsageProblem(f"--rate-limit: {error}") from None
    spread = _latency(latency, p99)
    demand = Demand(
        peak_under(rates, rate, spread.p99),
        spread,
        peers or len(settings.peers) or 1,
        settings.wait if wait is None else wait,
        settings.queue,
    )
    longest = max(demand.latency.p99, demand.latency.mean)
    if math.isnan(headroom) or demand.rate * longest * headroom > _MOST_SLOTS:
        raise UsageProblem(f"that does not fit in {_MOST_SLOTS:,} slots; check the units")
    sizes = size(demand, headroom, slots or (settings.slots if name else None))
    sizes |= {"rate": rate, "admitted_rate": demand.rate, "adaptive": settings.adapts}
    sizes |= {"rate_limit": _held(rates, rate), "backend": _backend(demand, rates, workers)}
    if as_json:
        print_json(sizes)
    else:
        click.echo("\n".join(_lines(sizes)))


def _observed(name: str | None, file: Path, admin: str | None) -> Traffic:
    if name is None:
        raise UsageProblem("--observed needs the NAME of a dependency")
    with reached(file, admin) as source:
        seen = traffic(running(source), name)
    click.echo(
        f"Observed in {seen.attempts:,} attempts: a peak of {seen.rate:.3g} calls/s, "
        f"a median of about {seen.median:.2g} s and a p99 of about {seen.p99:.2g} s.",
        err=True,
    )
    if seen.doubt:
        click.echo(printable(f"Warning: {seen.doubt}."), err=True)
    return seen


def _settings(name: str | None, file: Path) -> DependencySettings:
    if name is None:
        return load_config(file).defaults if was_given("config") else DependencySettings()
    parts = partitions_of(load_config(file).dependency)
    known = {f"{whole}/{cell}" if cell else whole: own for (whole, cell), own in parts.items()}
    if name not in known:
        raise UsageProblem(f"{file} has no dependency or cell named {name!r}{nearest(name, known)}")
    return known[name]


def _latency(median: float | None, p99: float | None) -> Latency:
    either = median or p99
    if not either or 0 in (median, p99):
        raise UsageProblem("give --latency, --p99 or both, as times above zero such as 1.5s")
    try:
        return Latency.between(either, p99 or either)
    except ValueError as error:
        raise UsageProblem(str(error)) from None


def size(demand: Demand, headroom: float, current: int | None) -> dict[str, Any]:
    slots = slots_for(demand.rate, demand.latency.p99, headroom, demand.peers)

    def choice(count: int) -> dict[str, Any]:
        return {"slots": count, "busy_rate": round(demand.busy_rate(count), 6)}

    return choice(slots) | {
        "rate": demand.rate,
        "latency": demand.latency.median,
        "p99": round(demand.latency.p99, 6),
        "headroom": headroom,
        "peers": demand.peers,
        "wait": demand.wait,
        "mean_in_flight": round(demand.rate * demand.latency.mean, 3),
        "rarely_busy": choice(demand.slots_for_busy_rate(RARELY)),
        "current": None if current is None else choice(current),
    }


def _held(rates: tuple[Rate, ...], peak: float) -> dict[str, Any] | None:
    """The rate that holds back most of a lasting peak, and how long the peak takes to use it up."""
    if not rates:
        return None
    tightest = min(rates, key=lambda rate: rate.amount / rate.seconds)
    excess = max(0.0, 1 - tightest.amount / tightest.seconds / peak)
    after = round(tightest.amount / peak, 6) if excess else None
    return {"rate": str(tightest), "share_over": round(excess, 6), "after": after}


def _backend(demand: Demand, rates: tuple[Rate, ...], workers: int | None) -> dict[str, Any] | None:
    if workers is None:
        return None
    serves = workers * demand.peers / demand.latency.mean
    lasting = min([demand.rate, *(rate.amount / rate.seconds for rate in rates)])
    excess = max(0.0, 1 - serves / lasting)
    return {"workers": workers, "serves": round(serves, 6), "share_over": round(excess, 6)}


def _share(part: dict[str, Any]) -> str:
    share = part["share_over"]
    return "over 99%" if share > 0.99 else "under 1%" if share < 0.01 else f"{share:.0%}"


def _notes(sizes: dict[str, Any]) -> Iterator[str]:
    if (held := sizes["rate_limit"]) and held["share_over"]:
        yield (
            f"This peak uses up the rate of {held['rate']} in {held['after']:,.4g} s. If it lasts, "
            f"{_share(held)} of its calls\nwait or are refused as throttled, "
            "however many slots there are."
        )
    elif held:
        yield f"This peak is within the rate of {held['rate']}."
    is_held = held and held["share_over"]
    if (backend := sizes["backend"]) and backend["share_over"]:
        cure = (
            "The adaptive limit sheds that excess."
            if sizes["adaptive"]
            else "Set `adaptive = true` to shed that excess."
        )
        load = "what the rate lets through" if is_held else "a lasting peak"
        yield (
            f"The workers serve {backend['serves']:.3g} calls/s, so {_share(backend)} of "
            f"{load} cannot be served,\nand more slots only make calls late. {cure}"
        )
    elif backend:
        load = "what the rate lets through" if is_held else "this peak"
        yield f"The workers serve {backend['serves']:.3g} calls/s, which is enough for {load}."
    if sizes["adaptive"]:
        yield (
            "Setting `slots` turns the adaptive limit off. Add `adaptive = true` to keep it,\n"
            "with these slots as its ceiling."
        )
    if sizes["latency"] == sizes["p99"]:
        yield "All calls are taken to last alike. Give --latency and --p99 for a spread."


def _lines(sizes: dict[str, Any]) -> list[str]:
    each = f" ÷ {sizes['peers']} peers" if sizes["peers"] > 1 else ""
    rows = [
        (sizes, "proposed"),
        (sizes["rarely_busy"], f"the fewest that refuse under {RARELY:.1%}"),
    ]
    if sizes["current"]:
        rows.append((sizes["current"], "yours"))
    capped = " that the rate lets start" if sizes["admitted_rate"] < sizes["rate"] else ""
    lines = [
        f"slots = {sizes['slots']}",
        f"  {sizes['admitted_rate']:.4g} calls/s{capped} × {sizes['p99']:.4g} s"
        f" × {sizes['headroom']:g} headroom{each}, and at least 2",
        "",
        f"Healthy calls refused as busy, with random arrivals and a {sizes['wait']:g} s wait:",
    ]
    for row, label in rows:
        busy = f"{row['busy_rate']:.2%}" if row["busy_rate"] >= 0.0001 else "<0.01%"
        lines.append(f"  {row['slots']:>6} slots  {busy:>7}  {label}")
    return lines + [f"\n{note}" for note in _notes(sizes)]
