"""Which cells, peers and limits a tenant has, and who shares them."""

from collections.abc import Mapping

from seawall._config.dependency import DependencySettings
from seawall._config.limits import Tenant
from seawall._config.root import Config
from seawall._config.values import public_url
from seawall._policy.cells import cells_of
from seawall._services.monitoring.counts import Json
from seawall._services.monitoring.tenants import Callers


def _share(settings: DependencySettings, part: Json, tenant: str) -> Json:
    """A rate's use is None unless the tenant is among those who use most of theirs."""
    used = {r["seconds"]: r["used"] for r in part.get("tenant_rates", ()) if r["tenant"] == tenant}
    rates = settings.tenant_cap(tenant).rate
    return settings.tenant.get(tenant, Tenant()).model_dump(include={"priority", "weight"}) | {
        "rates": [rate._asdict() | {"used": used.get(rate.seconds)} for rate in rates],
        "scopes": [row for row in part.get("scopes", ()) if row["tenant"] == tenant],
    }


def tenants_of(config: Config, parts: Mapping[str, Json], callers: Callers) -> Callers:
    """The tenants, configured or lately seen, of each dependency. Its cells count as one."""
    known = {name: set(settings.tenant) for name, settings in config.dependency.items()}
    for name, part in parts.items():
        own = known.setdefault(part["dependency"], set(config.defaults.tenant))
        own.update(part["tenants"], callers.get(name, ()))
        own.update(row["tenant"] for row in part["scopes"] if row["tenant"])
    return known


def placement(
    config: Config, parts: Mapping[str, Json], tenant: str, callers: Callers | None = None
) -> list[Json]:
    """Where a tenant's work goes, and which tenants, configured or lately seen, go there too."""
    places = []
    for dependency, tenants in tenants_of(config, parts, callers or {}).items():
        settings = config.dependency.get(dependency, config.defaults)
        known, cap = sorted(tenants), settings.tenant_cap(tenant)
        if not (settings.cell or tenant in known or cap.slots or cap.fleet_slots or cap.rate):
            continue
        homes = {other: cells_of(settings, other) or [""] for other in known if other != tenant}
        for cell in cells_of(settings, tenant) or [""]:
            name = f"{dependency}/{cell}" if cell else dependency
            part, own = parts.get(name, {}), settings.cell.get(cell, settings)
            places.append(
                {
                    "name": name,
                    "cell": cell,
                    "pinned": tenant in settings.tenant and bool(settings.tenant[tenant].cells),
                    "peers": list(map(public_url, own.peers)),
                    **own.tenant_cap(tenant).model_dump(include={"slots", "fleet_slots"}),
                    **_share(own, part, tenant),
                    **{key: part.get(key) for key in ("state", "cause")},
                    "use": part.get("tenants", {}).get(tenant),
                    "shared_with": [other for other, cells in homes.items() if cell in cells],
                }
            )
    return sorted(places, key=lambda place: not place["cell"])
