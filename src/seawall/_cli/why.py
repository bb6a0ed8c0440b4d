"""`seawall why`: one dependency's trouble, or one tenant's placement."""

from pathlib import Path

import click

from seawall._cli.common import UsageProblem, config_option, console, json_option, print_json
from seawall._cli.live import admin_option, reached, seen
from seawall._config.reader import load_config
from seawall._console import text
from seawall._console.placement import placement
from seawall._console.report import named, without_history
from seawall._engine.api import checked_tenant
from seawall._services.monitoring.counts import Json


@click.command("why")
@click.argument("name", required=False)
@click.option("--tenant", metavar="NAME", help="Show this tenant's cells, and who shares them.")
@admin_option
@config_option
@json_option
def command(
    name: str | None, tenant: str | None, admin: str | None, config: Path, as_json: bool
) -> None:
    """Say what is wrong with a dependency, and what to do.

    NAME is a dependency, or one cell as DEPENDENCY/CELL. With no NAME, all that are unwell.
    """
    if tenant is not None:
        places = _places(tenant, admin, config)
        places = [p for p in places if name is None or f"{p['name']}/".startswith(f"{name}/")]
        if as_json:
            print_json({"tenant": tenant, "places": places})
        else:
            console().print(text.tenant(tenant, places))
        return
    with reached(config, admin) as source, seen(source) as report:
        _explain(report, name, as_json)


def _explain(report: Json, name: str | None, as_json: bool) -> None:
    every = without_history(report["dependencies"])
    unwell = {key: part for key, part in every.items() if part["state"] not in ("healthy", "idle")}
    parts = unwell if name is None else named(every, name)
    if as_json:
        print_json(report | {"dependencies": parts})
        return
    if parts or report["warnings"] or report["alerts"]:
        console().print(text.why(report, parts, all_alerts=name is None))
    if not parts:
        click.echo("No dependency is unwell.")


def _places(tenant: str, admin: str | None, path: Path) -> list[Json]:
    try:
        checked_tenant(tenant)
    except ValueError as error:
        raise UsageProblem(str(error)) from None
    if admin is None and (config := load_config(path)).store is None:
        return placement(config, {}, tenant)  # The config alone decides where a tenant goes.
    with reached(path, admin) as source:
        return source.tenant(tenant)
