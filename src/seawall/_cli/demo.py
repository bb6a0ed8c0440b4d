"""`seawall demo`."""

from __future__ import annotations

import asyncio
import gc
import logging
import math
import os
from contextlib import suppress
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import click
from rich.live import Live

from seawall._cli.common import console, json_option, print_json, was_given
from seawall._extras import needs_extra

if TYPE_CHECKING:
    from seawall._drill.demo.scenario import Demo

_FRAME = 0.25


@click.command("demo")
@click.option(
    "--speed",
    type=click.FloatRange(1, 20),
    default=2.5,
    show_default=True,
    help="How many times faster than real time the scenario runs.",
)
@click.option(
    "--dashboard", is_flag=True, help="Show it in a browser, in real time, again and again."
)
@click.option(
    "--scene", type=click.Choice(["agents", "models"]), help="Play this one, and not both."
)
@json_option
def command(speed: float, dashboard: bool, scene: str | None, as_json: bool) -> None:
    """Watch agents survive a slow agent, a failing model and a runaway loop.

    It runs the official A2A and OpenAI SDKs on loopback, and needs no key, network or config.
    """
    if math.isnan(speed):
        raise click.BadParameter("expected a number", param_hint="--speed")
    for name in ("seawall", "a2a", "uvicorn"):  # The screen shows what their logs would.
        logging.getLogger(name).addHandler(logging.NullHandler())
    os.environ.setdefault("OTEL_INSTRUMENTATION_A2A_SDK_ENABLED", "false")  # Nobody reads spans.
    os.environ["no_proxy"] = ",".join(filter(None, (os.environ.get("no_proxy"), "127.0.0.1")))
    with needs_extra("demo" if scene != "agents" and not dashboard else "a2a"):
        from seawall._drill.demo import scenario  # noqa: F401

    if dashboard:
        if as_json or was_given("speed"):
            raise click.UsageError("--dashboard goes with neither --json nor --speed")
        if scene == "models":
            raise click.UsageError("--dashboard shows only the scene with agents")
        with suppress(KeyboardInterrupt):
            asyncio.run(_on_the_dashboard())
        return
    figures: dict[str, Any] = {"speed": speed, "clock": "real" if speed == 1 else "waits_and_cpu"}
    if scene != "models":
        figures |= _agents(speed, as_json)
    if scene is None and find_spec("openai") is None:
        click.echo('For the scene with models: in a checkout, pip install ".[demo]"', err=True)
    elif scene != "agents":
        figures["models"] = _models(speed, as_json)
    if as_json:
        print_json(figures)


def _agents(speed: float, quiet: bool) -> dict[str, Any]:
    from seawall._drill.demo import clock, orchestrator, view

    if quiet:
        return clock.run(_run(None), speed)
    screen = console()
    screen.print(view.introduction(speed))
    screen.print(view.summary(figures := clock.run(_run(_FRAME * speed), speed)))
    screen.print(
        f"The orchestrator, with travel.toml beside it:\n{orchestrator.__file__}\n", soft_wrap=True
    )
    return figures


def _models(speed: float, quiet: bool) -> dict[str, Any]:
    with needs_extra("demo"):
        from seawall._drill.demo import clock, model_scene, researcher

    if quiet:
        return clock.run(model_scene.play(lambda story: None), speed)
    screen = console()
    screen.print(model_scene.INTRODUCTION)
    screen.print(model_scene.summary(figures := clock.run(model_scene.play(screen.print), speed)))
    screen.print(f"The agent, with research.toml beside it:\n{researcher.__file__}", soft_wrap=True)
    return figures


async def _run(frame: float | None) -> dict[str, Any]:
    """`frame` is the time between two pictures, or None for none."""
    from seawall._drill.demo.scenario import started

    async with started() as demo:
        gc.freeze()  # A full collection of the imports would show in the latencies.
        async with asyncio.TaskGroup() as tasks:
            running = tasks.create_task(demo.run())
            if frame is not None:
                await _show(demo, running, frame)
        return demo.figures()


async def _on_the_dashboard() -> None:
    from seawall._config.gateway import Address
    from seawall._console.server import served
    from seawall._console.sources import RuntimeSource
    from seawall._drill.demo.scenario import started
    from seawall._services.monitoring.wiring import monitor_of

    async with started() as demo:
        runtime = demo.walled.wall._runtime
        monitor_of(runtime).round = 2.0  # The whole story takes about a minute.
        with served(RuntimeSource(runtime), Address("127.0.0.1", 0)) as url:
            click.echo(f"Open {url}\nCtrl-C ends the demo.")
            while True:
                async with asyncio.TaskGroup() as tasks:
                    await _tell(demo, tasks.create_task(demo.run()), _FRAME)
                for past in (demo.walled.trips, demo.unwalled.trips, demo.breaker):
                    past.clear()


async def _show(demo: Demo, running: asyncio.Task[None], frame: float) -> None:
    from seawall._drill.demo import view

    screen = console()
    if screen.is_terminal and not screen.is_dumb_terminal:
        with Live(console=screen, auto_refresh=False) as live:
            while not running.done():
                await asyncio.wait([running], timeout=frame)
                live.update(view.live(demo), refresh=True)
    else:
        await _tell(demo, running, frame)


async def _tell(demo: Demo, running: asyncio.Task[None], frame: float) -> None:
    from seawall._drill.demo import view

    phase = None
    while not running.done():
        await asyncio.sleep(0)
        if phase != demo.phase:
            console().print(view.STORY[phase := demo.phase])
        await asyncio.wait([running], timeout=frame)
