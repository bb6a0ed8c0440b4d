"""A server's tools: which wall each is behind, what the server says of it, and its results."""

from __future__ import annotations

import json
from collections.abc import Awaitable, Callable, Hashable
from fnmatch import fnmatchcase
from typing import NamedTuple

from seawall._content.contract import Contract
from seawall._content.mcp import check_tool_result, hides_output_schema, tool_shape
from seawall._engine.api import Call, DependencyState
from seawall._policy.faults import Failure, Fault
from seawall._protocols.mcp.messages import Json, object_in, objects_in
from seawall._util.bounded import BoundedMap, FairMap
from seawall._util.clock import now

MAX_PAGES = 100
#: How long a server's list of tools is believed, and how long if it lacks the tool being called.
_KEPT_FOR, _RELIST_AFTER = 60.0, 1.0
#: In bytes, for all the lists of one server.
_MAX_KEPT = 32 * 2**20
_COST_OF_AN_ENTRY = 400


class ToolWalls:
    """Finds the wall for each tool of one server."""

    def __init__(self, server: DependencyState) -> None:
        self.server = server
        self._config: object = None
        self._walls: list[DependencyState] = []
        #: A config that was found to have none. While it stands, a front need not ask.
        self.none_under: object = None

    @property
    def all(self) -> list[DependencyState]:
        """The dependencies that name this server as theirs."""
        runtime, name = self.server.runtime, self.server.dependency
        if runtime.config is not self._config:
            self._config, listed = runtime.config, runtime.config.dependency.items()
            self._walls = [runtime.dep(own) for own, keys in listed if keys.server == name]
            self.none_under = None if self._walls else self._config
        return self._walls

    def of(self, tool: str) -> DependencyState:
        """The wall that lists `tool`, else the first whose pattern matches, else the server's."""
        walls = self.all
        for wall in walls:
            if tool in wall.settings.tools:
                return wall
        for wall in walls:
            if any(fnmatchcase(tool, pattern) for pattern in wall.settings.tools):
                return wall
        return self.server

    def as_listed(self, tool: Json) -> Json:
        """A contract may reshape a result, which a client would then reject by `outputSchema`."""
        name = str(tool.get("name"))
        if not hides_output_schema(self.of(name).enforced_contract(name)):
            return tool
        return {key: value for key, value in tool.items() if key != "outputSchema"}


def server_of(wall: DependencyState) -> str:
    """The name of the dependency whose server a wall, or a cell of it, stands before."""
    return wall.settings.server or wall.dependency


class Tool(NamedTuple):
    """One entry of a list. It is kept as JSON text, so that its size is known.

    Attributes:
        is_safe_to_repeat: What its annotations claim. They are only hints.
    """

    name: str
    description: str
    output_schema: str | None
    is_safe_to_repeat: bool

    @classmethod
    def of(cls, listed: Json) -> Tool:
        hints, schema = object_in(listed, "annotations"), listed.get("outputSchema")
        is_safe = hints.get("readOnlyHint") is True or hints.get("idempotentHint") is True
        text = None if schema is None else json.dumps(schema)
        return cls(listed["name"], json.dumps(listed), text, is_safe)


Tools = dict[str, Tool]
#: Sends `tools/list` with a cursor, and returns the result or raises `Failure`.
GetPage = Callable[[str | None], Awaitable[Json]]


async def read_pages(get_page: GetPage) -> Tools:
    listed = await read_items(get_page, "tools")
    return {tool["name"]: Tool.of(tool) for tool in listed if isinstance(tool.get("name"), str)}


async def read_items(get_page: GetPage, member: str) -> list[Json]:
    """Every page. Only a missing cursor ends the list, or one that has been seen before."""
    items: list[Json] = []
    cursor: str | None = None
    seen: set[str] = set()
    for _ in range(MAX_PAGES):
        try:
            page = await get_page(cursor)
        except Failure as failure:
            # Some servers of 2025 write "" for the end, and take it for a bad cursor.
            if cursor == "" and failure.fault is Fault.CALLER:
                break
            raise
        items += objects_in(page, member)
        cursor = page.get("nextCursor")
        if not isinstance(cursor, str) or cursor in seen:
            break
        seen.add(cursor)
    return items


class ToolLists:
    """The lists that one server has given. Each belongs to a tenant, and `key` names it.

    Attributes:
        version: Read it before asking for a list, and pass it to `keep`.
    """

    def __init__(self) -> None:
        self.version = self._reviews = 0
        self._kept: FairMap[Hashable, tuple[float, Tools]] = FairMap(_MAX_KEPT)
        self._warned: BoundedMap[str, None] = BoundedMap(1_000)

    def fresh(self, tenant: str | None, key: Hashable, wanted: str | None) -> Tools | None:
        """The list, unless it is to be read again."""
        if (kept := self._kept.touch(tenant, key)) is None:
            return None
        read_at, tools = kept
        lacks_tool = wanted is not None and wanted not in tools
        return None if now() - read_at > (_RELIST_AFTER if lacks_tool else _KEPT_FOR) else tools

    def find(self, tenant: str | None, name: str) -> Tool | None:
        """A tool in the latest of the tenant's lists that has it, however old that is."""
        own = [tools for whose, _, (_, tools) in self._kept.items() if whose == tenant]
        return next((tools[name] for tools in reversed(own) if name in tools), None)

    def keep(self, tenant: str | None, key: Hashable, tools: Tools, version: int) -> None:
        """A list that was on its way when the tools changed is not kept."""
        if version == self.version:
            size = sum(2 * len(tool.description) + _COST_OF_AN_ENTRY for tool in tools.values())
            self._kept.put(tenant, key, (now(), tools), size + len(str(key)) + _COST_OF_AN_ENTRY)

    def follow(self, reviews: int) -> None:
        """Read the lists again if a tool has been held since they were. Pass `ToolAccess.held`."""
        if reviews != self._reviews:
            self._reviews = reviews
            self.changed()

    def changed(self) -> None:
        """The server has said that its tools changed, or has been restarted."""
        self.version += 1
        self._kept.clear()

    def check(
        self, wall: DependencyState, tool: Tool | None, contract: Contract | None, result: Json
    ) -> Json:
        """`result` within the tool's own schema and the contract. Raises `Violation`.

        A schema that cannot be used is passed over, as the SDKs' clients pass over the parts that
        a result does not reach. Failing each call would open the breaker for every other tool.
        """
        shape = None
        if tool is not None and tool.output_schema is not None:
            shape, name = tool_shape(tool.output_schema), tool.name[:255]
            if shape is None and name not in self._warned:
                self._warned.put(name, None)
                reason = f"the outputSchema of {name!r} is not valid, so its results are unchecked"
                wall.emit("schema", state="ignored", reason=reason)
        return check_tool_result(result, contract, shape)


def heed_annotations(call: Call, tool: Tool | None) -> None:
    """Let a trusted server mark its tool as safe to repeat, unless the user has spoken for it."""
    settings = call.dep.settings
    if not settings.trusted or tool is None or call.options.idempotent is not None:
        return
    spoken = any(
        own.idempotent is not None and fnmatchcase(call.skill, pattern)
        for pattern, own in settings.skill.items()
    )
    if not spoken and tool.is_safe_to_repeat:
        call.idempotent = True
