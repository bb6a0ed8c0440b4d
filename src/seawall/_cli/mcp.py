"""`seawall mcp`."""

import logging
from pathlib import Path
from typing import Any

import click

from seawall._cli.common import UsageProblem, config_option, was_given
from seawall._cli.server_lists import mcp_config_option, with_server_list
from seawall._config.problems import nearest
from seawall._config.reader import config_from, laid_over, read_toml
from seawall._config.root import Config
from seawall._extras import needs_extra
from seawall._util.stderr import STDERR

_DEFAULT_NAME = "mcp"


def _load(
    file: Path | None, servers: Path | None, name: str | None, flags: dict[str, Any]
) -> Config:
    data = {} if file is None else read_toml(file)
    data = data if servers is None else with_server_list(data, servers)
    if isinstance(hubs := data.get("hub"), dict) and name in hubs:
        data = laid_over(data, {"defaults": flags})
    elif isinstance(known := data.setdefault("dependency", {}), dict):
        if name is not None and (file or servers) and name not in known:
            raise UsageProblem(
                f"{file or servers} has no dependency {name!r}{nearest(name, known)}"
            )
        if isinstance(own := known.setdefault(name or _DEFAULT_NAME, {}), dict):
            own.update(flags)
    return config_from(data, file)


def _check(config: Config, name: str, program: tuple[str, ...]) -> None:
    own = config.dependency[name]
    if own.server is not None:
        raise UsageProblem(f"{name!r} is a wall for tools: use --name {own.server}")
    if own.peers or own.cell:
        raise UsageProblem(f"{name!r} is reached over HTTP: use `seawall gateway`")
    if not (program or own.command):
        raise UsageProblem(
            "give the server's command after --, as in: seawall mcp -- python server.py"
        )
    walls = [wall for wall in config.dependency.values() if wall is own or wall.server == name]
    for wall in walls:
        while isinstance(target := wall.fallback, str):
            wall = config.dependency[target]
            if wall.command is None and name not in (target, wall.server):
                raise UsageProblem(f"the fallback {target!r} needs a `command` of its own")


@click.command("mcp", context_settings={"allow_interspersed_args": False})
@config_option
@mcp_config_option
@click.option(
    "--name", help=f"The hub, or the dependency whose settings apply.  [default: {_DEFAULT_NAME}]"
)
@click.option("--timeout", metavar="DURATION", help='The limit for a call, such as "30s".')
@click.option("--slots", type=int, metavar="N", help="How many calls may run at once.")
@click.argument("program", nargs=-1, metavar="[--] COMMAND...")
def command(
    config: Path,
    mcp_config: Path | None,
    name: str | None,
    program: tuple[str, ...],
    **flags: Any,
) -> None:
    """Run a stdio MCP server behind walls, and restart it when it dies.

    In a desktop client's settings, put this before the server's own command. No config file is
    needed. COMMAND may be left out if the dependency has a `command`.

    With --mcp-config, or a --name that is a hub's, it serves many servers as one.
    """
    with needs_extra("gateway"):
        from seawall._config.server_lists import HUB
        from seawall._gateway.hub.stdio import HubProxy
        from seawall._gateway.mcp.pipes import run
        from seawall._gateway.mcp.stdio import Proxy

    named = was_given("config")
    file = config.expanduser() if named or (config.is_file() and not mcp_config) else None
    name = name or (HUB if mcp_config else None)
    loaded = _load(
        file, mcp_config, name, {key: value for key, value in flags.items() if value is not None}
    )
    own = name or _DEFAULT_NAME
    if own not in loaded.hub:
        _check(loaded, own, program)
    elif program:
        raise UsageProblem("a hub's servers have their own commands: give none after --")
    logging.basicConfig(format="seawall: %(message)s", stream=STDERR)
    logging.getLogger("seawall").setLevel(logging.INFO)
    if own in loaded.hub:
        run(loaded, lambda runtime, write: HubProxy(runtime, own, write))
    else:
        run(loaded, lambda runtime, write: Proxy(runtime, own, program, write))
