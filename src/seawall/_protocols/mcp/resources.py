"""Which server has a resource.

URIs stay as their servers write them, because tools' results and descriptions mention them too.
Only one that several servers list is shown as `server+uri`, a form that works for any URI.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator

from seawall._protocols.mcp.catalog import RESOURCES, TEMPLATES, Catalog, Kind
from seawall._protocols.mcp.messages import Json, objects_in
from seawall._protocols.mcp.names import fits_template, uri_prefix

#: Each server's catalog, by the server's label.
Known = dict[str, Catalog]


def listed(known: Known, kind: Kind) -> Iterator[Json]:
    counts = Counter(uri for catalog in known.values() for uri in catalog.of(kind))
    for label, catalog in known.items():
        for uri, item in catalog.of(kind).items():
            yield item if counts[uri] == 1 else item | {kind.key: uri_prefix(label) + uri}


def is_listed(catalog: Catalog, uri: str) -> bool:
    return uri in catalog.of(RESOURCES) or uri in catalog.of(TEMPLATES)


def candidates(known: Known, uri: str) -> list[str]:
    """The servers that have the best claim to a URI, or to a template."""
    scheme = uri.partition(":")[0] + ":"
    claims: list[Callable[[Catalog], bool]] = [
        lambda own: is_listed(own, uri),
        lambda own: any(fits_template(template, uri) for template in own.of(TEMPLATES)),
        lambda own: any(each.startswith(scheme) for each in own.of(RESOURCES) | own.of(TEMPLATES)),
        lambda own: "resources" in own.offers,
    ]
    for claim in claims:
        if labels := [label for label, catalog in known.items() if claim(catalog)]:
            return labels
    return []


def linked(result: Json) -> Iterator[str]:
    """The URIs to which a tool's result links. No list need have them."""
    for block in objects_in(result, "content"):
        if isinstance(uri := block.get("uri"), str):
            yield uri


def renamed(uri: str, shown: str, result: Json) -> Json:
    """The result of a read, with the URI by which the client asked."""
    if not isinstance(contents := result.get("contents"), list):
        return result

    def is_it(each: object) -> bool:
        return isinstance(each, dict) and each.get("uri") == uri

    return result | {
        "contents": [each | {"uri": shown} if is_it(each) else each for each in contents]
    }
