"""The pace at which one provider's quota can be used, learned from its 429s and its headers.

A cycle runs from the end of one rest to the end of the next. The first shows the provider's period.
From then on, the quota is what the provider accepted in the period before its last 429. Calls go a
little slower than that, then slowly faster, and if no 429 comes the pace is forgotten.

When a rest ends, calls start one for each round trip of a 429, and ever faster. So if the quota is
still used up, or soon is again, few of them are lost.
"""

import math
from collections import deque

from seawall._policy.rate_headers import Quota

#: The share of the quota that is used just after a 429, and what each period adds to it.
_BACK_OFF, _GROWTH = 0.9, 0.025
#: After this many periods with no 429 the pace grows fast, and after that many it is forgotten.
_DOUBT_AFTER, _FORGET_AFTER = 6, 14
#: A rest lasts a second or more, so shorter periods are probed no more often than this one.
_LEAST_PERIOD = 4.0
_USUAL_PERIOD = 60.0
#: The least that is left of the quota when the period before a 429 includes a rest.
_AFTER_A_REST = 0.8
#: After a rest, low priority waits for this share of the period, or this many calls, so that
#: retries go first and a token bucket gains a reserve.
_HEAD_START, _HEAD_START_CALLS = 0.1, 3
#: How long a 429 is remembered that has shown no quota.
_MEMORY = 120.0
#: One 429 alone shows a quota only after this many calls, and with a rest this long.
_TELLING_CALLS, _TELLING_REST = 20, 5.0
#: After a rest, the gap between calls shrinks to 1/e in this many round trips, and ends after that.
_RAMP, _RAMP_ENDS = 12, 60
_LEAST_TRIP, _LONGEST_TRIP = 0.002, 0.25
#: The shares of a quota from headers that low priority may take at once, and leaves free.
_LOW_BURST = _LOW_HEADROOM = 0.05
#: The longest gap between calls that is worth waiting for, to be spared a likely 429.
_BRIEF = 1.25
_MARKS = 64
_ROUNDING = 1e-9


class Pace:
    def __init__(self, since: float, accepted: int) -> None:
        """`accepted` calls have been served since then. 0 if that is not known."""
        #: Calls a second that the provider allows, and over how long it counts them.
        self.quota: float | None = None
        self.period = 0.0
        self._accepted = accepted
        #: Recent times, each with `_accepted` as it was then.
        self._marks: deque[tuple[float, int]] = deque(maxlen=4 * _MARKS)
        #: When this cycle began, with `_accepted` then, and whether that was the end of a rest.
        self._cycle = since, 0, False
        self._rejections = 0
        #: The last spell of 429s: when it began, when its rest ends, and the first call after it.
        self._blocked_at = self._rest_ends = -math.inf
        self._resumed_at: float | None = None
        self._accepted_at_resume = 0
        #: Whether that spell is the one that shows the period.
        self._is_measuring = True
        #: Whether the period is from a cycle that did not begin at the end of a rest.
        self._is_rough = False
        #: Whether 429s came back after the provider had served again. A short outage is no quota.
        self._has_recurred = False
        self._accepted_at_first = 0
        self._trip = _LEAST_TRIP
        self._sent_at = self._low_at = -math.inf
        #: How long the calls so far would have lasted at the pace: all, and those above low.
        self._all_until = self._urgent_until = self._ramp_until = -math.inf
        #: From headers: the calls that are left, until when, and of how many in how long.
        self._left = self._limit = self._told_period = 0.0
        self._told_at = self._told_until = -math.inf

    def rate(self, now: float) -> float | None:
        """Calls a second, going by 429s."""
        periods = max(0.0, now - self._rest_ends) / max(self.period, _LEAST_PERIOD)
        if self.quota is None or periods > _FORGET_AFTER:
            return None
        doubt = (max(0.0, periods - _DOUBT_AFTER) / 3) ** 3
        return self.quota * (_BACK_OFF + _GROWTH * periods + doubt)

    def told_rate(self, now: float) -> float | None:
        """Calls a second, going by headers."""
        return 1 / gap if (gap := self._told_gap(now)) else None

    def is_idle(self, now: float) -> bool:
        remembers = self.quota is None and now < self._rest_ends + _MEMORY
        return not (remembers or self.rate(now) or self._told_gap(now))

    # Learning

    def throttled(self, started: float, rest: float, is_guess: bool, now: float) -> None:
        """A call that began at `started` met a 429, and the rest has `rest` seconds to run.

        If that is a guess, and not the provider's word, the quota may be back sooner.
        """
        self._rejections += 1
        self._trip = min(max(now - started, _LEAST_TRIP), _LONGEST_TRIP)
        if self._rejections == 1 or (self._resumed_at is not None and started > self._resumed_at):
            self._begin_spell(now)
        self._resumed_at, self._rest_ends = None, max(self._rest_ends, now + rest)
        began, before, is_whole = self._cycle
        back_at = self._rest_ends - is_guess * rest / 2
        blocked, cycle = back_at - self._blocked_at, back_at - began
        longest, accepted = max(_USUAL_PERIOD, 2 * blocked), self._accepted - before
        if self._is_measuring:
            is_telling = accepted >= _TELLING_CALLS and blocked >= _TELLING_REST
            is_known = is_whole or (cycle <= 2 * longest and (is_telling or self._rejections > 1))
            if is_known and accepted > 0 and cycle > 0:
                self.period, self.quota = min(cycle, longest), accepted / cycle
                self._is_rough = not is_whole
        elif self._is_rough and self._shows_a_longer_period(accepted, cycle, blocked):
            self._is_measuring, self._is_rough = True, False
            self.period, self.quota = min(cycle, longest), accepted / cycle
        else:
            self.period = max(self.period, blocked)

    def _shows_a_longer_period(self, accepted: int, cycle: float, blocked: float) -> bool:
        """The first cycle may have begun late in one of the provider's windows."""
        is_one_period = blocked >= _TELLING_REST and self.period < cycle <= _USUAL_PERIOD + blocked
        return is_one_period and 0 < accepted < _AFTER_A_REST * (self.quota or 0.0) * cycle

    def _begin_spell(self, now: float) -> None:
        self._is_measuring = self.quota is None
        if self.quota is None:
            self._accepted_at_first = self._accepted
        elif self._accepted - self._accepted_at_first >= self.quota * self.period / 2:
            self._has_recurred = True
        if self._resumed_at is not None:
            # A pace that began with headers has had no rest before its first 429. That one may be
            # a stray, unless the headers also say that the quota is used up.
            is_whole = self._rejections > 1 or self._spare < 1
            self._cycle = self._resumed_at, self._accepted_at_resume, is_whole
        if not self._is_measuring:
            marks = [mark for mark in self._marks if mark[0] <= now - self.period]
            since, before = marks[-1] if marks else self._cycle[:2]
            has_rested = now - self.period < self._rest_ends
            least = (self.quota or 0.0) * _AFTER_A_REST * has_rested
            accepted = max(1, self._accepted - before)
            self.quota = max(least, accepted / max(now - since, self.period))
        self._blocked_at = now

    def rejected(self) -> None:
        """A call that `sent` has counted was not accepted after all."""
        self._accepted -= 1

    def told(self, quota: Quota, started: float, later: int, now: float) -> None:
        """The headers of a call that began at `started`, before `later` others."""
        if started < self._told_at:
            return
        self._told_at, self._told_until = started, now + quota.reset
        self._left = quota.remaining - later
        self._limit = quota.limit or max(self._limit, quota.remaining + 1)
        self._told_period = max(self._told_period, quota.reset)

    def sent(self, is_low: bool, now: float) -> None:
        if self._resumed_at is None and now >= self._rest_ends:
            self._resumed_at, self._accepted_at_resume = now, self._accepted
        if not self._marks or now >= self._marks[-1][0] + self.period / _MARKS:
            self._marks.append((now, self._accepted))
        self._accepted += 1
        rate = self.rate(now)
        gap = max(1 / rate if rate else 0.0, self._told_gap(now))
        most_owed = max(self.period, self._told_period, gap)
        self._all_until = min(max(self._all_until, now) + gap, now + most_owed)
        if is_low:
            self._low_at = now
        elif rate and self._has_recurred:
            owed = max(self._urgent_until, now) + 1 / rate
            self._urgent_until = min(owed, now + self.period / 2 + 1 / rate)
        trips = (now - self._rest_ends) / self._trip
        if self._rejections > 1 and 0 <= trips < _RAMP_ENDS:
            self._ramp_until = now + self._trip * math.exp(-trips / _RAMP)
        self._left -= 1
        self._sent_at = now

    # Waiting

    def low_wait(self, ahead: int, now: float) -> float:
        """Low priority goes evenly, and gets what the others leave."""
        rate, gap = self.rate(now), self._told_gap(now)
        if not (rate or gap):
            return 0.0
        burst = 0.0 if rate else gap * math.floor(self._limit * _LOW_BURST)
        head_start = max(self.period * _HEAD_START, _HEAD_START_CALLS / rate) if rate else 0.0
        start = max(self._all_until - burst, self._rest_ends + head_start, now)
        if now < self._told_until and self._spare < 1:
            start = max(start, self._told_until)
        return _seconds(start - now + ahead * (1 / rate if rate else self._usual_gap))

    def usual_wait(self, now: float) -> float:
        """The others may take all that the headers allow, and once 429s have recurred, half a
        period's calls at once.

        Beside low priority there is little to spare, so they also wait for the next turn, if that
        is brief.
        """
        rate, start = self.rate(now), now
        if rate and self.quota:
            start = self._urgent_until - self.period / 2
            if now < self._low_at + self.period and rate * _BRIEF >= 1:
                spare = max(0.0, (self.quota * self.period - 1) / rate - self.period)
                start = max(start, self._all_until - spare)
        if now < self._told_until and self._left < 1:
            start = max(start, min(self._sent_at + self._usual_gap, self._told_until))
        return _seconds(start - now)

    def ramp_wait(self, now: float) -> float:
        return _seconds(self._ramp_until - now)

    @property
    def _spare(self) -> float:
        return self._left - math.floor(self._limit * _LOW_HEADROOM)

    @property
    def _usual_gap(self) -> float:
        return self._told_period / self._limit if self._limit else 0.0

    def _told_gap(self, now: float) -> float:
        """The gap that spreads what is left until the reset. After it, that of a fresh quota."""
        if now < self._told_until and self._spare >= 1:
            return (self._told_until - now) / self._spare
        return self._usual_gap if now < self._told_until + self._told_period else 0.0


def _seconds(wait: float) -> float:
    return wait if wait > _ROUNDING else 0.0
