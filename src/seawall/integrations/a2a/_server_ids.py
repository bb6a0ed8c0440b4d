"""Task and context ids that show whose they are.

Half of an id is random, and the other half is a hash of that and of the tenant. So ownership needs
no table that could fill up or be lost, holds on every replica, and does not rest on how a store
scopes its rows. It needs no secret either: the id that another tenant could work out is a different
id, which names nothing. Ids keep a UUID's length, which the SDK's database store expects.
"""

from __future__ import annotations

import hashlib
import os
import uuid
from typing import TYPE_CHECKING

from a2a.auth.user import User
from a2a.server.agent_execution import RequestContext, RequestContextBuilder
from a2a.server.context import ServerCallContext

if TYPE_CHECKING:
    from a2a.types import SendMessageRequest, Task

#: Where a call context's `state` holds the caller's tenant.
TENANT = "seawall.tenant"

_HALF = 8


def _id_of(tenant: str, random: bytes) -> str:
    mark = hashlib.blake2b(random + tenant.encode(), digest_size=_HALF).digest()
    return str(uuid.UUID(bytes=random + mark))


def owns(tenant: str | None, id_: str) -> bool:
    """Where there are no tenants, every id is everyone's."""
    if tenant is None:
        return True
    try:
        return id_ == _id_of(tenant, uuid.UUID(id_).bytes[:_HALF])
    except ValueError:
        return False


class TenantUser(User):
    """The SDK's stores keep each user's rows apart."""

    def __init__(self, tenant: str) -> None:
        self._tenant = tenant

    @property
    def is_authenticated(self) -> bool:
        return True

    @property
    def user_name(self) -> str:
        return self._tenant


class OwnedIds(RequestContextBuilder):
    def __init__(self, inner: RequestContextBuilder) -> None:
        self._inner = inner

    async def build(
        self,
        context: ServerCallContext,
        params: SendMessageRequest | None = None,
        task_id: str | None = None,
        context_id: str | None = None,
        task: Task | None = None,
    ) -> RequestContext:
        if (tenant := context.state.get(TENANT)) is not None:
            task_id = task_id or _id_of(tenant, os.urandom(_HALF))
            context_id = context_id or _id_of(tenant, os.urandom(_HALF))
        return await self._inner.build(
            context=context, params=params, task_id=task_id, context_id=context_id, task=task
        )
