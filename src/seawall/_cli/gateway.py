"""`seawall gateway`."""

import logging
import os
from pathlib import Path
from typing import Any

import click

from seawall._cli.common import UsageProblem, config_option, was_given
from seawall._cli.server_lists import mcp_config_option, with_server_list
from seawall._config.gateway import Gateway, parse_address
from seawall._config.reader import config_from, read_toml
from seawall._config.root import Config
from seawall._extras import needs_extra

#: Defaults that a container image can set, and that the file and the flags outrank.
_VARIABLES = {"probes": "SEAWALL_PROBES", "drain": "SEAWALL_DRAIN"}


def _routes(**by_protocol: tuple[str, ...]) -> dict[str, dict[str, Any]]:
    routes: dict[str, dict[str, Any]] = {}
    for protocol, given in by_protocol.items():
        for text in given:
            name, _, url = (part.strip() for part in text.partition("="))
            if not name or not url or "://" in name:
                raise UsageProblem(
                    f"--{protocol} takes NAME=URL, such as hotels=http://127.0.0.1:9001"
                )
            route = routes.setdefault(name, {"protocol": protocol, "peers": []})
            if route["protocol"] != protocol:
                raise UsageProblem(f"{name!r} is given to both --a2a and --mcp")
            route["peers"].append(url)
    return routes


def _laid_over(table: Any, own: dict[str, Any]) -> Any:
    """A table that is not one is left for the config's own checks to report."""
    return table | own if isinstance(table, dict) else table


def _port_in(table: Any) -> int | None:
    try:
        return parse_address(table.get("listen", Gateway().listen)).port
    except (AttributeError, ValueError):
        return None


def _load(
    file: Path | None,
    routes: dict[str, dict[str, Any]],
    flags: dict[str, Any],
    servers: Path | None,
) -> Config:
    data = {} if file is None else read_toml(file)
    defaults = {key: os.environ[name] for key, name in _VARIABLES.items() if os.environ.get(name)}
    if isinstance(table := data.setdefault("gateway", {}), dict):
        data["gateway"] = defaults | table | flags
    if servers is not None:
        data = with_server_list(data, servers, _port_in(data["gateway"]))
    if isinstance(known := data.setdefault("dependency", {}), dict):
        known |= {name: _laid_over(known.get(name, {}), own) for name, own in routes.items()}
    return config_from(data, file)


def _log_to_stderr() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("seawall").setLevel(logging.INFO)


@click.command("gateway")
@config_option
@click.option("--listen", metavar="HOST:PORT", help="Where to serve.  [default: 127.0.0.1:8080]")
@click.option(
    "--admin", metavar="HOST:PORT", help='The admin port, or "off".  [default: 127.0.0.1:8081]'
)
@click.option("--probes", metavar="HOST:PORT", help="A port with health checks and metrics alone.")
@click.option("--a2a", multiple=True, metavar="NAME=URL", help="An A2A agent. May be repeated.")
@click.option("--mcp", multiple=True, metavar="NAME=URL", help="An MCP server. May be repeated.")
@mcp_config_option
@click.option("--access-log", metavar="WHERE", help='A line for each call: "stdout", or a file.')
@click.option("--workers", type=int, metavar="N", help="Processes that share the same limits.")
@click.option(
    "--allow-chaos",
    is_flag=True,
    help="Let `seawall drill` inject faults. For staging; needs SEAWALL_CHAOS_TOKEN.",
)
def command(
    config: Path,
    a2a: tuple[str, ...],
    mcp: tuple[str, ...],
    mcp_config: Path | None,
    **flags: Any,
) -> None:
    """Put walls in front of A2A agents, MCP servers and model providers.

    Serves /a2a/NAME, /mcp/NAME and /llm/NAME. With --a2a or --mcp, no file is read unless --config
    names one; give a name twice for two replicas. SIGHUP reloads the file, and SIGTERM drains.

    --mcp-config serves each server of a list at /mcp/NAME, and all of them at /mcp/all.
    """
    with needs_extra("gateway"):
        from seawall._gateway.process import run

    routes = _routes(a2a=a2a, mcp=mcp)
    named = was_given("config")
    file = config.expanduser() if named or not (routes or mcp_config) else None
    if not named and file is not None and not file.exists():
        raise UsageProblem(
            f"{file}: no such file; give --config FILE, --a2a NAME=URL or --mcp NAME=URL"
        )
    allow_chaos = flags.pop("allow_chaos")
    given = {key: value for key, value in flags.items() if value is not None}
    _log_to_stderr()
    run(lambda: _load(file, routes, given, mcp_config), click.echo, allow_chaos=allow_chaos)
