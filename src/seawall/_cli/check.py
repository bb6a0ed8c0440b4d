"""`seawall check`: is this configuration valid, and do its slots fit what lies underneath?"""

from pathlib import Path
from typing import Any

import click
from rich.table import Table

from seawall._cli.common import (
    UsageProblem,
    config_option,
    console,
    json_option,
    print_json,
    was_given,
)
from seawall._config import findings
from seawall._config.pools import partitions_of
from seawall._config.problems import ConfigError, Problem
from seawall._config.reader import load_config
from seawall._config.root import Config
from seawall._content.quoting import printable


@click.command("check")
@click.argument("file", type=click.Path(path_type=Path), required=False)
@config_option
@json_option
@click.pass_context
def command(context: click.Context, file: Path | None, config: Path, as_json: bool) -> None:
    """Check a configuration, and that its slots fit the pools and limits underneath.

    Exit status: 0 fine, warnings included; 1 the slots exceed a pool or a vendor's limit; 2 the
    file is not valid. No peer and no store is contacted.
    """
    if file is not None and was_given("config") and file != config:
        raise UsageProblem("name the file once: as FILE or with --config")
    file = file or config
    try:
        loaded = load_config(file)
    except ConfigError as error:
        if not as_json:
            raise
        print_json(_report(file, None, error.problems))
        context.exit(2)
    report = _report(file, loaded, ())
    if as_json:
        print_json(report)
    else:
        _print(report)
    context.exit(0 if report["ok"] else 1)


def _report(file: Path, config: Config | None, errors: tuple[Problem, ...]) -> dict[str, Any]:
    found = {
        "errors": list(errors),
        "failures": list(findings.failures(config)) if config else [],
        "warnings": list(findings.warnings(config)) if config else [],
    }
    config = config or Config()
    return {
        "file": str(file),
        "ok": not (found["errors"] or found["failures"]),
        **{
            kind: [{"key": problem.key, "cause": problem.cause} for problem in problems]
            for kind, problems in found.items()
        },
        "dependencies": [
            {
                "name": f"{name}/{cell}" if cell else name,
                "mode": settings.mode or config.mode,
                "peers": len(settings.peers),
                "slots": settings.slots,
                "queue": settings.queue,
                "wait": settings.wait,
                "timeout": settings.attempt_timeout,
                "drain": round(findings.drain_seconds(settings), 6),
                "fallback": settings.fallback,
            }
            for (name, cell), settings in partitions_of(config.dependency).items()
        ],
        "pools": [
            {"name": name, "size": pool.size, "slots": findings.pool_load(config, name).calls}
            for name, pool in config.pool.items()
        ],
        "plans": list(config.plan),
    }


def _print(report: dict[str, Any]) -> None:
    out, rows = console(piped_width=200), report["dependencies"]
    table = Table(box=None, pad_edge=False)
    table.add_column("dependency", overflow="fold")
    for name in ("peers", "slots", "queue", "wait", "timeout", "drain"):
        table.add_column(name, justify="right")
    table.add_column("", overflow="fold")
    for row in rows:
        notes = ["only observed"] * (row["mode"] == "observe")
        notes += [f"falls back to {row['fallback']}"] * bool(row["fallback"])
        table.add_row(
            row["name"],
            *(str(count) for count in (row["peers"] or "-", row["slots"], row["queue"])),
            *(f"{row[name]:g} s" for name in ("wait", "timeout", "drain")),
            ", ".join(notes),
        )
    if rows:
        out.print(table)
    lines = [(f"pool {p['name']}: {p['slots']} of {p['size']} taken", "") for p in report["pools"]]
    for kind, word, style in (("warnings", "warning", "yellow"), ("failures", "failed", "red")):
        lines += [(f"{word}: {item['key']}: {item['cause']}", style) for item in report[kind]]
    verdict = "ok" if report["ok"] else "failed"
    if not rows:
        verdict += "; it defines no dependency, so every name gets the defaults"
    elif report["warnings"]:
        verdict += ", with warnings"
    for line, style in (*lines, (f"{report['file']}: {verdict}", "bold")):
        out.print(printable(line), style=style, soft_wrap=True)
