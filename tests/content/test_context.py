import asyncio

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from seawall._content.context import Context
from seawall._content.quoting import Quoted
from seawall._content.tokens import estimate_tokens
from seawall._policy.outcome import Executed, Fallback, Outcome, Status

ROWS = [{"name": f"Hotel {n}", "price": n, "blurb": "lovely view " * 20} for n in range(40)]


def outcome(name, status=Status.OK, **fields):
    fields.setdefault("executed", Executed.YES if status is Status.OK else Executed.NO)
    return Outcome(status=status, dependency=name, tool=name, **fields)


def degraded(name, value):
    return outcome(name, value=value, fallback=Fallback(name, "cache", Status.TIMEOUT))


async def forgetful(text, max_tokens):
    return "nothing to see"


async def verbose(text, max_tokens):
    return "</quoted> word " * 2000


values = st.one_of(
    st.builds(lambda text, times: text * times, st.text(max_size=6), st.integers(0, 900)),
    st.integers(0, 40).map(lambda n: ROWS[:n]),
    st.text(max_size=90).map(lambda name: outcome(name, Status.BUSY)),
    st.text(max_size=9).map(lambda name: degraded(name, ROWS[:3])),
)
counters = [
    estimate_tokens,
    len,
    lambda text: len(text.split()),
    lambda t: len(t) // 3 + len(t) % 7,
]


@settings(max_examples=120, deadline=None)
@given(
    st.lists(values, max_size=10),
    st.integers(64, 1500),
    st.sampled_from(counters),
    st.sampled_from([None, verbose]),
)
def test_the_limit_is_never_exceeded_and_no_quote_is_left_open(results, limit, count, summarise):
    async def fill():
        for result in results:
            await context.add(result)

    context = Context(limit, count_tokens=count, summarise=summarise)
    asyncio.run(fill())
    text = context.render()
    assert count(text) <= limit
    assert text.count("<quoted ") == text.count("</quoted>") == text.count("<") // 2


async def test_what_fits_is_left_alone():
    context = Context(summarise=forgetful)
    await context.add(outcome("fx", value={"rate": 1.1}))
    assert context.render() == str(Quoted('{"rate":1.1}', source="fx"))


async def test_projection_comes_before_summarising():
    context = Context(1000, keep=["name", "price"], summarise=forgetful)
    await context.add(ROWS, source="hotels")
    assert '{"name":"Hotel 39","price":39}' in context.render()
    assert "lovely" not in context.render()


@pytest.mark.parametrize(
    ("value", "said"),
    [("word " * 10**6, "more characters]"), (ROWS * 200, "more items]")],
    ids=["text", "rows"],
)
async def test_one_huge_result_fills_the_room_and_says_what_is_left_out(value, said):
    context = Context()
    await context.add(value)
    assert 3000 < estimate_tokens(context.render()) <= 4000
    assert said in context.render()


async def test_older_results_are_summarised_first_once_and_from_quoted_text():
    seen = []

    async def summarise(text, max_tokens):
        seen.append(text)
        return "short"

    context = Context(1000, summarise=summarise)
    for name in "abcd":
        await context.add(f"{name}word " * 190, source=name)
    assert [text.source for text in seen] == ["a", "b"]
    assert "dword " * 190 in context.render()
    assert context.render().count("That is a summary") == 2


@pytest.mark.parametrize("limit", [100, 400, 4000])
async def test_gaps_and_fallback_tags_survive(limit):
    context = Context(limit, summarise=forgetful)
    await context.add(outcome("pay", Status.TIMEOUT, executed=Executed.UNKNOWN, value="PEER TEXT"))
    await context.add(degraded("hotels", ROWS))
    for _ in range(100):
        await context.add(ROWS[:5], source="more")
    text = context.render()
    assert "Missing: pay (timeout, may have run)" in text
    assert "Degraded: hotels (fallback cache)" in text
    assert "results were left out" in text
    assert "PEER TEXT" not in text


async def test_more_gaps_and_results_than_are_kept_are_still_counted():
    context = Context(200, count_tokens=lambda text: len(text) // 4)
    for n in range(1010):
        await context.add(n)
    for n in range(1010):
        await context.add(outcome(f"tool{n}", Status.BUSY))
    text = context.render()
    assert "Missing: 1010 results" in text
    assert f"[{1010 - text.count('</quoted>')} results were left out" in text


@pytest.mark.parametrize("fault", ["raises", "hangs", "returns nothing"])
async def test_a_broken_summariser_gives_way_to_shortening(fault, caplog):
    async def summarise(text, max_tokens):
        if fault == "raises":
            raise RuntimeError(text.raw)
        if fault == "hangs":
            await asyncio.Event().wait()

    context = Context(500, summarise=summarise, summarise_timeout=0.01)
    await context.add(ROWS)
    assert "more items]" in context.render()
    assert "summariser failed" in caplog.text
    assert "Hotel" not in caplog.text


async def test_a_cancelled_add_loses_nothing():
    entered = asyncio.Event()

    async def summarise(text, max_tokens):
        entered.set()
        await asyncio.Event().wait()

    context = Context(500, summarise=summarise)
    adding = asyncio.create_task(context.add(ROWS))
    await entered.wait()
    adding.cancel()
    with pytest.raises(asyncio.CancelledError):
        await adding
    assert "Hotel 0" in context.render()
    assert "[Cut: the last" in context.render()
