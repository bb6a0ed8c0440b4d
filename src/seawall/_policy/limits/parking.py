"""Lanes that cannot move for now are taken out of turn, so that no call has to look at them.

A lane is parked until a time, or until it is woken. Lanes that wait for the same thing form a
group, of which only the first need be asked.
"""

import math
from collections import OrderedDict
from collections.abc import Hashable
from heapq import heapify, heappop, heappush
from itertools import count
from typing import Generic, NamedTuple

from seawall._config.limits import PRIORITIES
from seawall._policy.limits.fair_queue import FairQueue, LaneKey, W
from seawall._policy.limits.window import ROUNDING


class _Spot(NamedTuple):
    until: float
    serial: int
    key: LaneKey
    group: Hashable


class Parking(Generic[W]):
    def __init__(self, line: FairQueue[W]) -> None:
        self._line = line
        self.spots: dict[LaneKey, _Spot] = {}
        self._groups: dict[Hashable, OrderedDict[LaneKey, None]] = {}
        #: A heap, which may still hold spots that have been left.
        self._alarms: list[_Spot] = []
        self._serials = count()
        self._woken: dict[LaneKey, None] = {}

    def park(self, key: LaneKey, until: float, group: Hashable = None) -> None:
        self._line.set_aside(key)
        spot = self.spots[key] = _Spot(until, next(self._serials), key, group)
        if group is not None:
            self._groups.setdefault(group, OrderedDict())[key] = None
        if until < math.inf:
            heappush(self._alarms, spot)

    def unpark(self, key: LaneKey) -> None:
        """Its turn had come when it was parked, so it goes first."""
        if (spot := self.spots.pop(key, None)) is None:
            return
        self._line.put_back(key)
        if spot.group is not None:
            del self._groups[spot.group][key]
            if not self._groups[spot.group]:
                del self._groups[spot.group]
        if len(self._alarms) > 2 * len(self.spots):
            self._alarms = [spot for spot in self.spots.values() if spot.until < math.inf]
            heapify(self._alarms)

    def wake(self, lane: Hashable) -> None:
        """Have `unpark_due` take it. This is safe while the lanes are being gone through."""
        for priority in range(len(PRIORITIES)):
            if (priority, lane) in self.spots:
                self._woken[priority, lane] = None

    def wake_all(self) -> None:
        self._woken = dict.fromkeys(self.spots)

    def unpark_due(self, now: float) -> tuple[float, W | None]:
        """Returns when the next is due, and its first waiter."""
        due, self._woken = self._woken, {}
        while (spot := self._next()) is not None and spot.until <= now + ROUNDING:
            due[heappop(self._alarms).key] = None
        for key in reversed(due):
            self.unpark(key)
        spot = self._next()
        return (math.inf, None) if spot is None else (spot.until, self._line.first_of(spot.key))

    def groups(self) -> list[Hashable]:
        return list(self._groups)

    def first_in(self, group: Hashable) -> W | None:
        keys = self._groups.get(group)
        return self._line.first_of(next(iter(keys))) if keys else None

    def _next(self) -> _Spot | None:
        while self._alarms and self.spots.get(self._alarms[0].key) is not self._alarms[0]:
            heappop(self._alarms)
        return self._alarms[0] if self._alarms else None
