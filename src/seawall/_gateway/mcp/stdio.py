"""`seawall mcp`: the walls between a client on our stdin and stdout, and a stdio server."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from seawall._content.limits import Meter
from seawall._engine.api import RemoteAttempt, Runtime
from seawall._gateway.mcp.child import ask_child
from seawall._gateway.mcp.messages import ABOUT_A_TASK, PASSTHROUGH, Answer, Request
from seawall._gateway.mcp.relay import Relay
from seawall._gateway.mcp.server import Server
from seawall._gateway.mcp.stdio_front import MAX_OPEN, StdioFront, Write
from seawall._gateway.mcp.supervised import Setup, Supervised
from seawall._gateway.mcp.tasks import Ask
from seawall._policy.faults import Failure, Fault, refusal
from seawall._protocols.common import jsonrpc
from seawall._protocols.common.jsonrpc import Json
from seawall._protocols.mcp import messages as mcp
from seawall._protocols.mcp.handshakes import NOT_READY
from seawall._protocols.mcp.questions import heed_answer, heed_question
from seawall._protocols.mcp.revisions import ROOTS
from seawall._protocols.mcp.roots import RootsGate
from seawall._protocols.mcp.tools import server_of
from seawall._util.bounded import BoundedMap
from seawall.integrations._mcp_process import Child


class _Question(NamedTuple):
    child: Child
    id: Any
    method: str


class Proxy(StdioFront):
    """`command` starts the server, in place of the dependency's own."""

    def __init__(self, runtime: Runtime, name: str, command: Sequence[str], write: Write) -> None:
        super().__init__(runtime, name, write)
        self.server = Server(runtime.dep(name))
        #: The calls that asked for progress, by their tokens.
        self.progress: dict[object, Callable[[Json], None]] = {}
        #: The attempts that are running, and where.
        self.calls: dict[RemoteAttempt, Child] = {}
        self._command = command
        self._setup = Setup()
        self._supervised: dict[str, Supervised] = {}
        #: The servers' requests, by the ids that the client sees. A new run counts from 0 again,
        #: and must not be given an approval that was meant for the last.
        self._asked: BoundedMap[object, _Question] = BoundedMap(MAX_OPEN)
        self.main = self.supervised(name)

    def supervised(self, name: str) -> Supervised:
        if name not in self._supervised:
            settings, given = (
                self.runtime.dep(name).settings,
                not self._supervised and self._command,
            )
            command = given or settings.command
            if command is None:
                raise refusal(Fault.NOT_SENT, f"{name} has no `command`")
            env = {**os.environ, **settings.environment()}
            cwd = settings.cwd if given else settings.working_dir
            self._supervised[name] = Supervised(
                name, command, env, cwd, self._setup, self._hear, self._lost
            )
        return self._supervised[name]

    async def start(self) -> None:
        await self.main.child()

    def notified(self, notification: Request) -> None:
        self._setup.note(notification)
        for supervised in self._supervised.values():
            if (running := supervised.running) is not None and not running.stalled:
                running.write(notification.raw)

    def answered(self, response: Json) -> bool:
        if (question := self._asked.pop(response.get("id"), None)) is None:
            return False
        (child, id, method), member = question, mcp.member_of(response)
        member = self._setup.roots.to_give(member) if method == ROOTS else member
        child.write(jsonrpc.dumps({"jsonrpc": "2.0", "id": id} | member))
        heed_answer(id, self._calls_on(child))
        for gate in self._gates_of(child):
            gate.ended(id, answered=True)
        return True

    def _calls_on(self, child: Child) -> list[RemoteAttempt]:
        return [remote for remote, where in self.calls.items() if where is child]

    def _gates_of(self, child: Child) -> list[RootsGate]:
        """One, or none if the server has ended."""
        return [each.gates[child] for each in self._supervised.values() if child in each.gates]

    async def answer(self, request: Request) -> Answer:
        with contextlib.closing(request):
            if request.method in PASSTHROUGH:
                return await self._pass_through(request)
            scope, key = request.scope_and_key(None, self.server.dep.settings.budget)
            owner = await self.server.owners.of_state(None, request)
            return await _StdioRelay(self, request).run(scope, key, owner)

    async def _pass_through(self, request: Request) -> Answer:
        server, supervised = self.server, self.main
        if request.method in ABOUT_A_TASK:
            owner = await server.owners.of_task(None, request.name)
            supervised = self.supervised(owner.dependency) if owner else supervised
        kind = mcp.request_kind(request.method)
        try:
            answer = await _ask(supervised, request)
        except Failure as failure:
            if kind:
                server.dep.count_request(kind, None, failure)
            raise
        if kind:
            server.dep.count_request(kind, None, answer.failure())
        if answer.result is not None:
            self._setup.note(request)
        await server.check_answer(None, request, answer, server.dep.name)
        return answer

    async def _hear(self, child: Child, line: bytes, message: Json) -> None:
        method, params = message["method"], mcp.object_in(message, "params")
        if "id" in message:
            whole, id = jsonrpc.loads(line), mcp.fresh_id()
            self._asked.put(id, _Question(child, whole["id"], method))
            heed_question(whole, calls := self._calls_on(child))
            for gate in self._gates_of(child) if method == ROOTS else ():
                gate.asked(whole["id"], in_call=bool(calls))
            line = jsonrpc.dumps(whole | {"id": id})
        elif method == mcp.CANCELLED:
            for shown, asked in self._asked.items():
                if asked[:2] == (child, params.get("requestId")):
                    del self._asked[shown]
                    heed_answer(asked.id, self._calls_on(child))
                    for gate in self._gates_of(child):
                        gate.ended(asked.id, answered=False)
                    line = jsonrpc.dumps(message | {"params": params | {"requestId": shown}})
                    break
        elif method == mcp.PROGRESS:
            token = params.get("progressToken")
            if type(token) in (str, int) and token in self.progress:
                self.progress[token](message)
        elif (checked := await self.server.check_notification(None, message)) is not message:
            line = jsonrpc.dumps(checked)
        await self.write(line)

    def _lost(self, child: Child) -> None:
        """Withdraw the questions of a server that has ended."""
        self.server.lists.changed()
        for id in [id for id, asked in self._asked.items() if asked.child is child]:
            del self._asked[id]
            withdrawal = self.write(jsonrpc.dumps(mcp.cancellation(id)))
            self.runtime.keep(asyncio.ensure_future(withdrawal))

    def terminate(self) -> None:
        for supervised in self._supervised.values():
            supervised.terminate()

    async def stop(self) -> None:
        self.server.tasks.close()
        await super().stop()
        await asyncio.gather(*(supervised.stop() for supervised in self._supervised.values()))


async def _ask(supervised: Supervised, request: Request) -> Answer:
    """The answer to a request that takes no slot."""
    child = await supervised.child()
    await child.writable()
    return await ask_child(child, request.id, request.raw, Meter())


class _StdioRelay(Relay):
    def __init__(self, proxy: Proxy, request: Request) -> None:
        super().__init__(proxy.server, request)
        self._proxy = proxy

    def asker(self, remote: RemoteAttempt) -> Ask:
        return partial(_ask, self._proxy.supervised(server_of(remote.call.dep)))

    async def exchange(self, remote: RemoteAttempt, message: Json, meter: Meter) -> Answer:
        proxy, id, token = self._proxy, message["id"], self.request.meta.get("progressToken")
        async with remote.before_sending(NOT_READY):
            child = await proxy.supervised(server_of(remote.call.dep)).child()
            await child.writable()
        if has_token := type(token) in (str, int):
            proxy.progress[token] = partial(self.heard, remote.call)
        proxy.calls[remote] = child
        try:
            return await ask_child(child, id, jsonrpc.dumps(message), meter, remote)
        finally:
            del proxy.calls[remote]
            if has_token:
                proxy.progress.pop(token, None)
