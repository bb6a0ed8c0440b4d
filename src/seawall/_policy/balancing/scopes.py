"""Blames the smallest scope that explains a peer's trouble: a tenant, a skill, or the peer.

A scope that fails gets a breaker of its own. The peer's breaker counts as ever, but when it trips
on the failures of one scope, only that scope's opens. A 429 rests the tenant and skill that met it,
and the rest widens when the next answer to someone else is a 429 too.

While nobody else has been seen, the scope and the peer are the same thing. The peer's own breaker
or rest is used, marked `only`, and is handed to that scope when someone else calls.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from itertools import islice, takewhile

from seawall._config.dependency import DependencySettings
from seawall._policy.balancing.changes import Change
from seawall._policy.balancing.peer import Holder, Peer
from seawall._policy.balancing.throttle import Endings, Throttle
from seawall._policy.blame_scope import ANONYMOUS, WHOLE, BlameScope, scope_of
from seawall._policy.breaker import CLOSED, HALF_OPEN, OPEN, Breaker, Rule, Trip
from seawall._policy.faults import Failure, Fault, refusal
from seawall._util.bounded import BoundedMap

#: The reason for closing a peer's breaker that has turned out to be one scope's.
HANDED_OVER = "the failures were those of one tenant or model, and others are calling"
#: With these protocols a skill is a model, which can be down while the others work.
_MODEL_PROTOCOLS = ("openai", "anthropic", "gemini")
#: Failures of others that make it everyone's trouble. One could be chance, which a hostile tenant
#: would only have to wait for.
_WITNESSES = 2
#: How many endings are kept to tell whose the failures are. A breaker that tenants share keeps at
#: least its window, since it may trip on the oldest failure there.
_EVIDENCE = 32
_IN_A_ROW = (Rule.FAILURES, Rule.GATEWAY_FAILURES, Rule.LOCAL_FAILURES)
_TENANT, _SKILL = range(2)
_PROBE_GUESS = 1.0
_RESTS_SHOWN = 20
_NOBODY = BlameScope(ANONYMOUS)


class Scopes:
    """One router's. `close` closes a peer's breaker, given the peer, the cause and the time."""

    settings: DependencySettings

    def __init__(
        self, announce: Callable[[Change], object], close: Callable[[Peer, str, float], object]
    ) -> None:
        self._announce = announce
        self._close = close
        #: The peers whose breaker or rest may be marked `only`.
        self.provisional: dict[Peer, None] = {}
        #: What all the calls seen so far have in common.
        self._seen: BlameScope | None = None
        #: The last 429 that no success has followed: where, whose, when, and the end of its rest.
        self._throttled: tuple[Peer, BlameScope, float, float] | None = None
        self._failed_probe: BlameScope | None = None
        #: For on-call: the last rests that were short of a whole peer, by its URL and their scope.
        self.rested: BoundedMap[tuple[str | None, BlameScope], Throttle] = BoundedMap(_RESTS_SHOWN)
        #: And how many attempts that "failed" or were "throttled" were blamed on such a scope.
        self.blamed: Counter[str] = Counter()

    def configure(self, settings: DependencySettings, peers: Iterable[Peer]) -> None:
        self.settings = settings
        self._by_skill = settings.protocol in _MODEL_PROTOCOLS
        self.provisional = {peer: None for peer in peers if peer in self.provisional}
        for peer in peers if settings.breaker is None else ():
            peer.throttles.breakers.clear()

    # Who calls

    def meet(self, tenant: str | None, skill: str | None, now: float) -> None:
        """Take note of a caller. If it is the first other one, narrow what was provisional."""
        own, seen = scope_of(tenant, skill), self._seen
        self._seen = own if seen is None else seen.joined(own)
        for peer in list(self.provisional) if seen != self._seen else ():
            self._hand_over(peer, now)

    def is_everyone(self, scope: BlameScope) -> bool:
        """Whether all the calls seen so far lie within the scope."""
        return self._seen is None or scope.joined(self._seen) == scope

    def _hand_over(self, peer: Peer, now: float) -> None:
        throttles, breaker = peer.throttles, peer.breaker
        if (only := throttles.everyone.only) and not self.is_everyone(only):
            wide, throttles.everyone = throttles.everyone, Throttle()
            own = throttles.rest_of(only)
            own.until, own.next, own.why = max(own.until, wide.until), wide.next, wide.why
        if breaker.only and breaker.state is not CLOSED:
            only, cause, left = BlameScope(*breaker.only), breaker.cause, breaker.until - now
            if not self.is_everyone(only):
                self._close(peer, HANDED_OVER, now)
                self._open(peer, only, cause, now, max(0.0, left))

    def _own(self, holder: Holder) -> BlameScope:
        return scope_of(holder.tenant, holder.skill if self._by_skill else None)

    # Breakers

    def started(self, peer: Peer, holder: Holder, now: float) -> None:
        for scope, breaker in peer.throttles.breakers_of(self._own(holder)):
            if breaker.state is not CLOSED and breaker.admits(now):
                if breaker.state is OPEN:
                    self._tell(peer, scope, HALF_OPEN, "sending one probe")
                breaker.start_probe(now)

    def left(self, peer: Peer, holder: Holder) -> None:
        """It has no verdict, so another call may probe in its place."""
        for _, breaker in peer.throttles.breakers_of(self._own(holder)):
            if holder.started >= breaker.until:
                breaker.probing = False

    def succeeded(self, holder: Holder, latency: float, now: float) -> bool:
        """As `count`, which for a success is true only if it was slow."""
        is_own_affair = self.count(holder, None, latency, now)
        holder.peer.throttles.served(scope_of(holder.tenant, holder.skill), now)
        if (last := self._throttled) and last[0] is holder.peer and holder.started > last[2]:
            self._throttled = None
        if is_own_affair and holder.epoch == holder.peer.breaker.epoch:
            holder.peer.breaker.probing = False
        return is_own_affair

    def count(self, holder: Holder, fault: Fault | None, latency: float, now: float) -> bool:
        """Count a success or a fault. Returns whether it is only its own scope's affair."""
        peer, rules = holder.peer, self.settings.breaker
        self.meet(holder.tenant, holder.skill, now)
        own = self._own(holder)
        if rules is None or (own == _NOBODY and self.is_everyone(own)):
            return False
        if fault is Fault.NOT_SENT and peer.url is not None:
            self.left(peer, holder)  # Nothing in a call decides whether the peer can be reached.
            return False
        is_bad = fault is not None or peer.breaker.is_slow(latency)
        if self._probed(holder, own, is_bad, now):
            self.blamed["failed"] += 1
            return True
        if holder.epoch != peer.breaker.epoch:
            return False
        if peer.breaker.state is not CLOSED:
            return is_bad and self._hogs_the_probe(peer, own, now)
        if is_bad:
            peer.throttles.unsettled = True
            for scope in own.with_wider():
                peer.throttles.breaker_of(scope, now)
        shared = max(_EVIDENCE, rules.window)
        _note(peer.throttles.endings, own, is_bad, shared)
        for scope, breaker in list(peer.throttles.breakers_of(own)):
            if breaker.state is not CLOSED or _is_before(holder.started, breaker):
                continue
            breaker.configure(rules, None)
            trip = breaker.count(fault, latency)
            most = shared if scope.tenant is None else _EVIDENCE
            if not _note(breaker.endings, own, is_bad, most):
                # One that has closed is kept to tell which results are from before that.
                if not _is_before(next(iter(peer.running.values()), now), breaker):
                    peer.throttles.breakers.pop(*scope)
            elif trip is not None:
                blamed = self._smallest(peer, scope, breaker.endings, trip)
                if not self.is_everyone(blamed):
                    self._isolate(peer, blamed, trip.cause, now)
        return False

    def _probed(self, holder: Holder, own: BlameScope, is_bad: bool, now: float) -> bool:
        """Settle the probes that this call was.

        True if it failed in a scope that is cut off, or that has been since the call began.
        """
        peer, is_cut_off = holder.peer, False
        for scope, breaker in list(peer.throttles.breakers_of(own)):
            if breaker.state is CLOSED:
                is_cut_off = is_cut_off or _is_before(holder.started, breaker)
                continue
            if holder.started >= breaker.until and not is_bad:
                breaker.close(now)
                self._tell(peer, scope, CLOSED, "the probe succeeded")
            elif holder.started >= breaker.until and is_cut_off:
                breaker.probing = False  # A smaller scope has taken the blame.
            elif holder.started >= breaker.until:
                self._open(peer, scope, "the probe failed", now)
            is_cut_off = True
        return is_cut_off and is_bad

    def _hogs_the_probe(self, peer: Peer, own: BlameScope, now: float) -> bool:
        """Who fails the peer's probe twice running leaves the next one to someone else."""
        before, self._failed_probe = self._failed_probe, own
        both = WHOLE if before is None else before.joined(own)
        if self.is_everyone(both):
            return False
        self._open(peer, both, "the probe failed", now)
        return True

    def narrows(self, peer: Peer, trip: Trip, now: float) -> bool:
        """The peer's breaker has tripped. Returns whether a smaller scope takes the blame."""
        throttles, self._failed_probe = peer.throttles, None
        for holder in peer.running if throttles.endings else ():
            self.meet(holder.tenant, holder.skill, now)
        unreachable = trip.rule is Rule.LOCAL_FAILURES and peer.url is not None
        blamed = WHOLE if unreachable else self._smallest(peer, WHOLE, throttles.endings, trip)
        if not self.is_everyone(blamed):
            self._isolate(peer, blamed, trip.cause, now)
            return True
        throttles.endings.clear()
        for tenant, skill, breaker in list(throttles.breakers.items()):
            if breaker.state is CLOSED:
                throttles.breakers.pop(tenant, skill)
        self._opens_for(peer, blamed)
        return False

    def adopts(self, peer: Peer, scope: BlameScope) -> bool:
        """Whether a breaker that another process has opened for the scope is the peer's here."""
        self._seen = self._seen or (None if scope == WHOLE else scope_of(*scope))
        if self.is_everyone(scope):
            self._opens_for(peer, scope)
        return self.is_everyone(scope)

    def _opens_for(self, peer: Peer, scope: BlameScope) -> None:
        """Say on whose failures the peer's own breaker opens."""
        peer.breaker.only = None if scope == WHOLE else scope
        if scope != WHOLE:
            self.provisional[peer] = None

    def _smallest(self, peer: Peer, scope: BlameScope, endings: Endings, trip: Trip) -> BlameScope:
        """The part of `scope` that explains why its breaker has tripped."""
        rules = self.settings.breaker
        assert rules is not None
        in_a_row = trip.rule in _IN_A_ROW
        newest = reversed(endings)
        recent = Counter(
            takewhile(lambda ending: ending[1], newest)
            if in_a_row
            else islice(newest, rules.window)
        )
        witnesses = max(1, min(_WITNESSES, rules.failures // 2))
        parts = list(scope)
        for side in (_TENANT, _SKILL):
            failures: Counter[str | None] = Counter()
            for (own, is_bad), count in recent.items():
                if is_bad:
                    failures[own[side]] += count
            if parts[side] is not None or not failures:
                continue
            most = failures.most_common(1)[0][0]
            others: Counter[bool] = Counter()
            for (own, is_bad), count in recent.items():
                if own[side] != most and (in_a_row or not _is_cut_off(peer, own)):
                    others[is_bad] += count
            if others[True] < max(witnesses, others.total() * rules.failure_rate / 2):
                parts[side] = most
        return BlameScope(*parts)

    def _isolate(self, peer: Peer, scope: BlameScope, cause: str, now: float) -> None:
        if not _is_cut_off(peer, scope):
            self._open(peer, scope, cause, now)

    def _open(
        self, peer: Peer, scope: BlameScope, cause: str, now: float, seconds: float | None = None
    ) -> None:
        if seconds is None:
            seconds = self.settings.breaker.cooldown if self.settings.breaker else 0.0
        breaker = peer.throttles.breaker_of(scope, now)
        breaker.open(cause, now + seconds, now)
        self.blamed["failed"] += sum(is_bad for _, is_bad in breaker.endings)
        breaker.endings.clear()
        self._tell(peer, scope, OPEN, cause, seconds)

    def _tell(
        self, peer: Peer, scope: BlameScope, state: str, cause: str, seconds: float | None = None
    ) -> None:
        about = "for calls with no tenant" if scope == _NOBODY else scope.skill
        self._announce(Change("breaker", peer, state, cause, seconds, scope.tenant, about))

    # Rests

    def rest(
        self, peer: Peer, scope: BlameScope, seconds: float | None, now: float, why: str = ""
    ) -> float:
        """Rest a scope. Returns how long the rest has to run."""
        rest, told = self.rest_of(peer, scope, now)
        before, rest.why = rest.until, why
        rest.extend(seconds, self.settings.max_rest, now)
        if told != WHOLE:
            self.blamed["throttled"] += 1
            self.rested.put((peer.url, told), rest)
        if rest.until > max(before, now):
            state, left = "resting" if before <= now else "extended", rest.until - now
            self._announce(Change("rest", peer, state, why or "it is rate limiting", left, *told))
        if self._throttled is not None and self._throttled[:3] == (peer, scope, now):
            self._throttled = peer, scope, now, rest.until
        return max(0.0, rest.until - now)

    def rest_from_fleet(
        self, peer: Peer, scope: BlameScope, now: float
    ) -> tuple[Throttle, BlameScope]:
        """As `rest_of`, for a 429 that another process has met."""
        if scope.tenant is not None:
            return peer.throttles.rest_of(scope), scope
        self._seen = self._seen or (None if scope == WHOLE else scope_of(*scope))
        return self.rest_of(peer, scope, now)

    def rest_of(self, peer: Peer, scope: BlameScope, now: float) -> tuple[Throttle, BlameScope]:
        """The rest that stands for a scope, and whom it holds back."""
        if (scope.tenant is not None and scope.skill is None) or not self.is_everyone(scope):
            return peer.throttles.rest_of(scope), scope
        rest = peer.throttles.rest_of(WHOLE)
        if scope == WHOLE or rest.until <= now or rest.only is not None:
            rest.only = None if scope == WHOLE else scope
        if rest.only is not None:
            self.provisional[peer] = None
        return rest, WHOLE

    def throttled(self, holder: Holder, failure: Failure, now: float) -> BlameScope:
        """Whom a 429, or a 503 with `Retry-After`, concerns."""
        peer, own = holder.peer, scope_of(holder.tenant, holder.skill)
        self.meet(holder.tenant, holder.skill, now)
        if failure.tenant_only:
            return BlameScope(own.tenant)
        widest = BlameScope(None, own.skill if failure.skill_only else None)
        if failure.status is not Fault.THROTTLED.status:
            return widest  # The peer is busy or down, whoever asks.
        last = self._throttled
        if last is not None and last[0] is peer and last[3] > now:
            both = own.joined(last[1])
            own = both if both.joined(widest) == widest else own
        self._throttled = peer, own, now, now
        return own


def refusal_at(
    peers: Iterable[Peer], pin: Peer | None, tenant: str | None, skill: str | None, now: float
) -> Failure | None:
    """Why none of the peers takes such a call, slots apart: the reason that ends first.

    A pinned call reaches an ejected owner, but not a dependency that is open as a whole.
    """
    rests: list[tuple[BlameScope, Throttle]] = []
    breakers: list[tuple[BlameScope, Breaker]] = []
    for peer in peers:
        throttles = (pin or peer).throttles
        if not peer.breaker.admits(now):
            breakers.append((WHOLE, peer.breaker))
        elif peer.throttles.unsettled and (own := peer.throttles.refusing(tenant, skill, now)):
            breakers.append(own)
        elif throttles.unsettled and throttles.until(tenant, skill) > now:
            rests.append(throttles.longest(tenant, skill))
        else:
            return None
    if rests:
        scope, rest = min(rests, key=lambda pair: pair[1].until)
        why, is_own = rest.why or "it asked for a rest", scope.tenant is not None
        limit = "rest" if scope == WHOLE else "scoped_rest"
        return refusal(Fault.RESTING, why, rest.until - now, tenant_only=is_own, limit=limit)
    scope, first = min(breakers, key=lambda pair: pair[1].until)
    wait = first.until - now if first.until > now else _PROBE_GUESS
    whose = " and ".join(name for name, part in zip(scope._fields, scope, strict=True) if part)
    cause = f"{first.cause}, for this {whose or 'caller'} alone" if scope != WHOLE else first.cause
    limit = "" if scope == WHOLE else "scoped_breaker"
    return refusal(Fault.OPEN, cause, wait, tenant_only=scope.tenant is not None, limit=limit)


def _note(endings: Endings, own: BlameScope, is_bad: bool, most: int) -> bool:
    """Returns whether any of the last `most` endings is bad. If none is, none is kept."""
    if is_bad or endings:
        endings.append((own, is_bad))
    while len(endings) > most:
        if endings.popleft()[1] and not any(bad for _, bad in endings):
            endings.clear()
    return bool(endings)


def _is_before(started: float, breaker: Breaker) -> bool:
    """Whether a call began before the breaker last changed state."""
    return breaker.since is not None and started < breaker.since


def _is_cut_off(peer: Peer, scope: BlameScope) -> bool:
    return any(breaker.state is not CLOSED for _, breaker in peer.throttles.breakers_of(scope))
