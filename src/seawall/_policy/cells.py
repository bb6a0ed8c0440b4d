"""Which cells a tenant lives in.

Rendezvous hashing: a tenant ranks the cells by a hash of both names and takes the first. Adding a
cell to n moves only the 1/(n+1) of tenants that rank it highest. The hash is part of Seawall's
compatibility promise: changing it would move every tenant.
"""

import hashlib

from seawall._config.dependency import DependencySettings


def _score(tenant: str, cell: str) -> bytes:
    pair = f"{cell}\0{tenant}".encode("utf-8", "surrogatepass")
    return hashlib.blake2b(pair, digest_size=8).digest()


def cells_of(settings: DependencySettings, tenant: str | None) -> list[str]:
    """The cells that take this tenant's new work. Callers with no tenant count as one tenant.

    An explicit pin holds even while all its cells drain: moving that tenant is a person's choice.
    """
    name = tenant or ""
    serving = [cell for cell, own in settings.cell.items() if not own.draining]
    if name in settings.tenant and (pinned := settings.tenant[name].cells):
        return [cell for cell in pinned if cell in serving] or list(pinned)
    serving.sort(key=lambda cell: _score(name, cell), reverse=True)
    return serving[: settings.cells_per_tenant]
