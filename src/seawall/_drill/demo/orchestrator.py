"""A travel orchestrator that asks three A2A agents at once. Copy it, with travel.toml.

wall = Seawall.load("travel.toml")
trip = await plan_trip(wall, connect(wall), "Lisbon")
"""

from collections.abc import Mapping
from typing import Any

from seawall import Seawall
from seawall.integrations.a2a import A2AClient


def connect(wall: Seawall) -> dict[str, A2AClient]:
    return {name: A2AClient(wall, name) for name in ("flights", "hotels", "fx")}


async def plan_trip(wall: Seawall, agents: Mapping[str, A2AClient], city: str) -> dict[str, Any]:
    """Answers within the plan's budget. Raises a SeawallError only if there are no flights."""
    trip = await wall.gather(
        {
            "flights": lambda: agents["flights"].call({"to": city}),
            "hotels": lambda: agents["hotels"].call({"city": city, "nights": 3}),
            "fx": lambda: agents["fx"].call({"from": "USD", "to": "EUR"}),
        },
        plan="trip",
    )
    answer = {name: reply.data for name, reply in trip.values.items()}
    if trip.missing:
        answer["note"] = trip.for_model()["detail"]
    return answer
