"""What a peer's latency is taken to be without a queue, from the means of its batches."""

import pytest

from seawall._policy.balancing.peer import History


@pytest.mark.parametrize(
    ("means", "has_room", "usual"),
    [
        ([0.5], False, 0.5),
        ([0.9] * 40, False, 0.9),
        ([1.2] * 40, True, 1.2),
        ([1.2] * 40, False, 1),
        ([3] * 4, True, 3),
        ([3] * 3, True, 1),
        ([3] * 40, False, 1),
        ([2, 3, 4, 5, 6, 7], True, 1),
    ],
    ids=[
        "a fall is taken at once",
        "a small fall by and by",
        "a small rise with slots to spare",
        "but not with full slots",
        "steady slowness",
        "but not at once",
        "nor with full slots",
        "a queue that grows",
    ],
)
def test_the_usual_latency_follows_the_peer_and_not_its_queue(means, has_room, usual):
    history = History()
    for now, mean in enumerate([0.1, *[1] * 5, *means]):
        history.add(now, history.due, [mean] * 4, has_room)
        assert (history.usual is None) is (now == 0)
    assert history.usual == pytest.approx(usual, abs=0.01)
