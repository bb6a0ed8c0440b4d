"""Takes each A2A request to where it belongs. Only those that start work go through the walls."""

from __future__ import annotations

import asyncio
from typing import TYPE_CHECKING, Any

from seawall._content.a2a import ReplyCheck
from seawall._content.contract import meter_for
from seawall._content.limits import Meter
from seawall._engine.api import Call, Options, current_attempt, run_call, step
from seawall._gateway.a2a import cards, sends
from seawall._gateway.a2a.agents import PASSTHROUGH_SECONDS, Agent
from seawall._gateway.a2a.answers import JSON, Answer, invalid, unwrap
from seawall._gateway.a2a.listing import list_tasks
from seawall._gateway.a2a.owners import Owners
from seawall._gateway.a2a.requests import OTHER, SEND, STREAM, A2ARequest, Op
from seawall._gateway.front import Front, FrontContext, Route
from seawall._gateway.links import Events
from seawall._http.exchange import Exchange, Refused
from seawall._http.headers import Headers, for_caller
from seawall._http.upstream import Reply
from seawall._policy.faults import Failure, Fault
from seawall._policy.outcome import Executed
from seawall._protocols.a2a.errors import KINDS, WireError, error_of_failure, typed_error
from seawall._protocols.common import jsonrpc
from seawall._protocols.common.jsonrpc import Json, Malformed
from seawall._protocols.common.metadata import MalformedBudget, scope_of

if TYPE_CHECKING:
    from seawall._gateway.a2a.signing import Signer

_REASONS = {kind.jsonrpc: kind.reason for kind in KINDS.values()}
_STATUS_WORDS = {
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    500: "INTERNAL",
    503: "UNAVAILABLE",
}
_EXTENSION = Options(front=True, streaming=True)


class A2aFront(Front):
    def __init__(self, app: FrontContext) -> None:
        super().__init__(app)
        self._owners = Owners(app)
        self._signer: Signer | None = None

    def reloaded(self) -> None:
        self._owners.reloaded()
        key, self._signer = self.app.config.gateway.sign_cards, None
        if key is not None or any(link.settings.card.trusted for link in self.app.links):
            from seawall._gateway.a2a import signing

            self._signer = signing.Signer(key) if key else None

    def refuse(self, exchange: Exchange, rest: str, refused: Refused) -> None:
        reason = "INTERNAL_ERROR" if refused.status >= 500 else "INVALID_REQUEST"
        error = typed_error(reason, refused.reason, rest=bool(rest)).error
        if rest:
            word = _STATUS_WORDS.get(refused.status, error["status"])
            error.update(code=refused.status, status=word)
        body = {"error": error} if rest else {"jsonrpc": "2.0", "id": None, "error": error}
        exchange.respond(refused.status, JSON | refused.headers, jsonrpc.dumps(body))

    def starts_work(self, exchange: Exchange, route: Route, rest: str) -> bool:
        return exchange.method == "POST"

    def error(self, name: str, rest: str, failure: Failure, id: Any) -> tuple[int, Headers, bytes]:
        status, headers, error = error_of_failure(name, failure, rest=bool(rest))
        body = {"error": error} if rest else {"jsonrpc": "2.0", "id": id, "error": error}
        return status, JSON | headers, jsonrpc.dumps(body)

    async def handle(self, exchange: Exchange, route: Route, rest: str) -> None:
        app, request = self.app, A2ARequest(exchange, route, rest)
        try:
            if rest in cards.CARD_PATHS and exchange.method in ("GET", "HEAD"):
                await cards.serve(request, self._owners.candidates(request), self._for_callers)
                return
            if app.has_tenants:
                request.tenant = await app.tenant_of(exchange, route.access)
            request.read(app)
            if request.op is SEND or request.op is STREAM:
                if request.tenant is not None:
                    await self._owners.admit(request)
                if exchange.held is not None:
                    await request.load_input()
                await sends.send(self._owners, request)
            elif request.op is OTHER:
                await self._extension(request)
            elif request.op is Op.LIST:
                (await list_tasks(self._owners, request)).send(request)
            elif request.op is Op.EXTENDED_CARD:
                await self._extended_card(request)
            else:
                await self._about_task(request, await self._owners.of_task(request))
        except Malformed as bad:
            self._turn_away(request, bad)
        except MalformedBudget as bad:
            self._turn_away(request, Malformed(jsonrpc.INVALID_PARAMS, str(bad)))
        except Failure as failure:
            await self._fail(request, failure.with_traceback(None))  # or each would leave a cycle
        finally:
            if exchange.held is not None:
                request.close()

    def _turn_away(self, request: A2ARequest, bad: Malformed) -> None:
        request.id = request.id if bad.id is None else bad.id
        self.app.malformed(request.exchange, request.route.dep.name, bad)
        error = typed_error(_REASONS[bad.code], bad.reason, rest=bool(request.rest))
        self._send_error(request, error)

    def _send_error(self, request: A2ARequest, error: WireError) -> None:
        Answer.of_error(request, error).send(request)

    async def _fail(self, request: A2ARequest, failure: Failure) -> None:
        if request.exchange.started:
            request.exchange.end(sends.error_event(request, failure))
        elif isinstance(failure.value, Answer):
            failure.value.send(request)
        else:
            if failure.executed is Executed.NO:
                await request.route.pacer.wait(request.exchange)
            name = request.route.dep.name
            self._send_error(request, error_of_failure(name, failure, rest=bool(request.rest)))

    async def _about_task(self, request: A2ARequest, agent: Agent) -> None:
        """Straight to the task's owner, however full or broken its dependency is."""
        try:
            await self._ask_owner(request, agent)
        except Failure as failure:
            if failure.fault is not Fault.CANCELLED:
                about = {"skill": f"task {request.op.name.lower()}", "peer": agent.link.owner.peer}
                name = agent.dep.name
                self.app.runtime.report_failure(name, failure, origin=request.exchange, **about)
            raise

    async def _ask_owner(self, request: A2ARequest, agent: Agent) -> None:
        contract = None if request.op is Op.PUSH else self.app.contract_of(agent.link)
        check = ReplyCheck(contract, resumed=request.op is Op.SUBSCRIBE) if contract else None
        with agent.link.passthrough(request.op.name.lower(), request.tenant):
            if request.op is Op.SUBSCRIBE:
                with self.app.open_stream(request.tenant):
                    await self._subscribe(request, agent, check, meter_for(contract))
                return
            for run in self._owners.runs_of(request) if request.op is Op.CANCEL else ():
                run.cancel_asked = True
            answer = await agent.call(request, None, {}, contract)
        if (failure := answer.failure()) is not None:
            raise failure
        if request.op is not Op.PUSH:
            for run in self._owners.runs_of(request):
                run.saw(unwrap(answer.result)[1])
            answer.check(check)
            answer.tag(sends.tag_for(request, agent))
        answer.send(request)

    async def _subscribe(
        self, request: A2ARequest, agent: Agent, check: ReplyCheck | None, meter: Meter
    ) -> None:
        seconds, loop = agent.link.settings.attempt_timeout, asyncio.get_running_loop()
        tag = sends.tag_for(request, agent)
        try:
            async with asyncio.timeout(min(seconds, PASSTHROUGH_SECONDS)) as limit:
                with await agent.send(request, await agent.card(), None, {}) as reply:
                    await reply.head()
                    if not reply.is_stream:
                        answer = await agent.read(request, reply, None)
                        raise answer.failure() or invalid("the answer is not a stream")
                    limit.reschedule(loop.time() + seconds)
                    request.exchange.start(200, for_caller(reply.headers))
                    source = Events(reply, meter, request.exchange)
                    while events := await source.next():
                        for event in events:
                            if event.data:
                                answer = Answer.read(request, event.data, exact=check is None)
                                answer.event = event
                                if answer.check(check):
                                    answer.tag(tag)
                                    await request.exchange.send(answer.as_event())
                    request.exchange.end()
        except TimeoutError:
            raise Failure(Fault.TIMEOUT, "the subscription ran out of time") from None

    async def _extension(self, request: A2ARequest) -> None:
        """A method that the gateway does not know is work like any other, relayed unread."""
        if request.tenant is not None:
            reason = "with tenants, only A2A's own methods pass: another might read any task"
            raise Malformed(jsonrpc.METHOD_NOT_FOUND, reason)
        scope = scope_of(None, request.route.budget, None)
        call = Call(
            request.route.dep, _EXTENSION, self._open_extension, (request,), {}, scope=scope
        )
        call.origin = request.exchange
        await run_call(call)
        if call.failure is not None:
            raise call.failure
        if call.attempt is None:
            call.value.send(request)
            return
        attempt, call.attempt = call.attempt, None
        try:
            with call.value as reply:
                request.exchange.start(200, for_caller(reply.headers))
                source = Events(reply, Meter(), request.exchange)
                while events := await step(attempt, source.next()):
                    await request.exchange.send(b"".join([event.raw for event in events]))
            attempt.finish()
            request.exchange.end()
        finally:
            attempt.finish(Failure(Fault.CANCELLED, "the caller hung up"))

    async def _open_extension(self, request: A2ARequest) -> Answer | Reply:
        attempt = current_attempt()
        agent = self._owners.agents[self.app.links.of_attempt(attempt)]
        reply = await agent.send(request, await agent.card(), None, {})
        try:
            await reply.head()
            if reply.is_stream:
                attempt.defer()
                return reply
            answer = await agent.read(request, reply, None)
        except BaseException:
            reply.close()
            raise
        if (failure := answer.failure()) is not None:
            raise failure
        return answer

    async def _extended_card(self, request: A2ARequest) -> None:
        *others, last = self._owners.candidates(request)
        for agent in (*others, last):
            try:
                with agent.link.passthrough("card", request.tenant):
                    answer = await agent.call(request, None, {})
                break
            except Failure:
                if agent is last:
                    raise
        if answer.failure() is None and isinstance(answer.result, dict):
            card = Answer.read(request, answer.body(), exact=False).result
            answer.replace(self._for_callers(request, card))
            answer.headers = {k: v for k, v in answer.headers.items() if k != "etag"}
        answer.send(request)

    def _for_callers(self, request: A2ARequest, card: Json) -> Json:
        card = cards.rewritten(
            card, self.app.validator.base_url(request.exchange) + request.route.path
        )
        return card if self._signer is None else self._signer.signed(card)
