"""`seawall dashboard`: the fleet in a browser, through the store."""

import time
from contextlib import suppress
from pathlib import Path

import click

from seawall._cli.common import config_option
from seawall._cli.live import stored
from seawall._config.gateway import Address, parse_address


@click.command("dashboard")
@click.option(
    "--listen", type=parse_address, default="127.0.0.1:8082", show_default=True, metavar="HOST:PORT"
)
@click.option(
    "--allow-host", "hosts", multiple=True, metavar="NAME", help="A DNS name that browsers use."
)
@config_option
def command(listen: Address, hosts: tuple[str, ...], config: Path) -> None:
    """Serve the dashboard for every process that shares the store."""
    from seawall._console.server import served

    with (
        stored(config, "; a gateway with none has the dashboard on its admin port") as source,
        served(source, listen, hosts) as url,
        suppress(KeyboardInterrupt),
    ):
        click.echo(f"The dashboard is at {url}")
        if not listen.loopback:
            click.echo(
                "Warning: anyone who can reach this port can read state and tenants' names, and "
                "the token travels in clear. Put it behind TLS.",
                err=True,
            )
        while True:
            time.sleep(3600)
