"""Turns a request to /llm/<dependency> into a call, and its end into the provider's terms."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any
from urllib.parse import unquote

from seawall._config.models import MODEL_PROTOCOLS
from seawall._engine.api import MAX_LABEL_LENGTH, NO_OPTIONS, Call, Options, is_label, run_call
from seawall._gateway.front import Front, FrontContext, Route
from seawall._gateway.llm import access
from seawall._gateway.llm.relay import Relay, Send
from seawall._http.exchange import Exchange, Refused
from seawall._http.headers import Headers, for_caller
from seawall._policy.faults import Failure
from seawall._protocols.common import jsonrpc
from seawall._protocols.common.grants import report_headers
from seawall._protocols.common.metadata import MalformedBudget, in_headers, scope_of
from seawall._protocols.models import call as calls
from seawall._protocols.models.attempt import ModelAttempt
from seawall._protocols.models.dialect import Dialect
from seawall._protocols.models.request import ModelRequest, plain_dialect
from seawall._services.ownership import Owner, owners_of
from seawall._services.spend.metering import metered

_ACTED_ON = jsonrpc.Spelling("model", "stream", "n", "max_tokens", "max_completion_tokens")
_MULTIPART = ("/audio/transcriptions", "/audio/translations")
#: These belong to the gateway's own account with the provider.
_NOT_TO_CALLERS = ("set-cookie", "openai-organization", "openai-project")
#: Dialects whose answers no later request refers to.
_STATELESS = ("chat", "generate_content")


class LlmFront(Front):
    def __init__(self, app: FrontContext) -> None:
        super().__init__(app)
        self._protocols: dict[str, str] = {}
        #: The dependencies whose tenants must be kept from one another's stored things.
        self._guarded: set[str] = set()

    def reloaded(self) -> None:
        config = self.app.config
        self._protocols = {
            name: own.protocol
            for name, own in config.dependency.items()
            if own.protocol is not None and own.protocol in MODEL_PROTOCOLS
        }
        shared = {name for name in self._protocols if access.shares_key(config, name)}
        self._guarded = shared if self.app.has_tenants else set()

    async def handle(self, exchange: Exchange, route: Route, rest: str) -> None:
        app, dep = self.app, route.dep
        protocol, strict = self._protocols.get(dep.name), dep.name in self._guarded
        if protocol is None:
            raise Refused(404, "this route is no longer configured")
        tenant = await app.tenant_of(exchange, route.access) if app.has_tenants else None
        request = self._request(exchange, protocol, rest)
        try:
            scope = scope_of(in_headers(exchange.headers), route.budget, tenant)
        except MalformedBudget as error:
            raise Refused(400, str(error)) from None
        given, owner = _options(exchange.headers), None
        tracks = strict or not (route.has_one_peer or request.dialect.name in _STATELESS)
        try:
            if tracks:
                owner = await access.owner_of(request, dep, tenant, strict=strict)
        except Failure as failure:
            exchange.respond(*self.error(dep.name, rest, failure, None))
            return
        if owner is not None and owner.dependency in self._protocols:
            dep, given = app.runtime.dep(owner.dependency), replace(given, peer=owner.peer)
        options = calls.options_for(request, dep, given)
        send = Send(app, exchange, request, partial(_remember, route, tenant) if tracks else None)
        call = metered(Call(dep, options, send, (), {}, scope=scope))
        call.origin = exchange
        try:
            await run_call(call)
            await self._answer(exchange, route, call, send)
        finally:
            if call.attempt is not None:
                call.value.model.leave()
            call.value = call.attempt = None
            call.forget_failure()

    async def _answer(self, exchange: Exchange, route: Route, call: Call, send: Send) -> None:
        if isinstance(relay := call.value, Relay):
            await relay.run(exchange, _shown(relay.model.headers) | calls.headers_about(call))
            return
        if call.failure is not None and not call.attempts:
            await route.pacer.wait(exchange)
        answer = calls.answer_of(call, send.request.dialect)
        headers = _shown(answer["headers"]) | report_headers(call.budget)
        exchange.respond(answer["status"], headers, answer["body"].encode("latin-1"))

    def _request(self, exchange: Exchange, protocol: str, rest: str) -> ModelRequest:
        access.check_path(rest)
        data, problem = None, "the body must be a JSON object"
        try:
            if exchange.body and isinstance(data := self.app.json_of(exchange), dict):
                _ACTED_ON.read(data)
        except jsonrpc.Malformed as bad:
            data, problem = None, bad.reason
        request = ModelRequest(protocol, exchange.method, rest, exchange.body, data, jsonrpc.dumps)
        if request.computes and not (isinstance(data, dict) or request.route.endswith(_MULTIPART)):
            raise Refused(400, problem)
        return request

    def _dialect(self, name: str) -> Dialect:
        return plain_dialect(self._protocols.get(name, "openai"))

    def refuse(self, exchange: Exchange, rest: str, refused: Refused) -> None:
        name = unquote(exchange.path.partition("/llm/")[2].partition("/")[0])
        error = {"message": f"Seawall: {refused.reason}"}
        answer = calls.error_answer(self._dialect(name), refused.status, error)
        headers = answer["headers"] | refused.headers
        exchange.respond(refused.status, headers, answer["body"].encode())

    def starts_work(self, exchange: Exchange, route: Route, rest: str) -> bool:
        return True

    def error(self, name: str, rest: str, failure: Failure, id: Any) -> tuple[int, Headers, bytes]:
        answer = calls.refusal_answer(self._dialect(name), name, failure)
        headers = answer["headers"] | calls.error_headers(self.app.runtime.dep(name))
        return answer["status"], headers, answer["body"].encode()


def _options(headers: Headers) -> Options:
    if (key := headers.get("idempotency-key")) is None:
        return NO_OPTIONS
    if not is_label(key):
        raise Refused(400, f"an Idempotency-Key is 1 to {MAX_LABEL_LENGTH} printable characters")
    return Options(key=key)


def _shown(headers: Headers) -> Headers:
    shown = for_caller(headers)
    for name in _NOT_TO_CALLERS:
        shown.pop(name, None)
    return shown


async def _remember(route: Route, tenant: str | None, model: ModelAttempt) -> None:
    """Note whose the ids are that an answer has shown, and which peer has them."""
    if not model.stored_ids or model.request.data.get("store") is False:
        return
    attempt, table = model.remote.attempt, owners_of(route.dep)
    owner = Owner(attempt.call.dep.dependency, attempt.peer.url or "")
    for id_ in model.stored_ids:
        table.remember(tenant, access.STORED, id_, owner)
    if tenant is not None:
        await table.stored(tenant)
