"""`seawall key`: a new API key for a tenant, and the line that lets it in."""

import json
import secrets

import click

from seawall._cli.common import UsageProblem, json_option, print_json
from seawall._config.identity import MAX_TENANT_LENGTH, hash_of_key, is_tenant_name


@click.command("key")
@click.argument("tenant")
@json_option
def command(tenant: str, as_json: bool) -> None:
    """Make an API key for a tenant. It is shown once and stored nowhere."""
    if not is_tenant_name(tenant):
        raise UsageProblem(f"a tenant's name is 1 to {MAX_TENANT_LENGTH} printable characters")
    key = "sw_" + secrets.token_urlsafe(32)
    if as_json:
        print_json({"tenant": tenant, "key": key, "hash": hash_of_key(key)})
        return
    click.echo(f"Give this key to {tenant}:\n\n{key}\n\nAdd its hash to the configuration:\n")
    click.echo(f'[identity.keys]\n{json.dumps(tenant, ensure_ascii=False)} = "{hash_of_key(key)}"')
