"""Whether a call to a model goes, waits or is refused under `tokens` and `spend`."""

from types import SimpleNamespace

import pytest

from seawall._config.limits import TenantCap
from seawall._config.spend import Price
from seawall._policy.faults import Fault
from seawall._policy.limits.spend import Account
from seawall._policy.limits.window import Window
from seawall._policy.prices import PriceList, usd_of
from seawall._policy.purse import NOTHING, Cost
from seawall._policy.usage import TOKEN_TYPES, UsageTable


def account(tenant=None, **limits):
    made = Account(tenant)
    made.configure(TenantCap(**limits), lambda _, rate: Window(rate))
    return made


def use(account, cost, now=0):
    account.reserve(cost, now)(cost, now)


@pytest.mark.parametrize("limits", [{"tokens": "1000/day"}, {"spend": "1/min"}])
def test_a_request_larger_than_a_whole_budget_is_told_so(limits):
    assert account(**limits).spent(Cost(1000, 1), 0, 0) is None
    refused = account(**limits).spent(Cost(1001, 1.01), 0, 0)
    assert (refused.fault, refused.retry_after) == (Fault.BUDGET, None)
    assert refused.reason.endswith("lower its output cap")


def test_a_request_larger_than_a_minutes_tokens_goes_once_it_has_the_minute_to_itself():
    pace, large = account(tokens="1000/min"), Cost(5000)
    assert (pace.spent(large, 0, 0), pace.wait(large, 0, low=False)) == (None, 0)
    use(pace, Cost(1))
    assert pace.wait(large, 59, low=False) > 0
    assert pace.wait(large, 61, low=False) == 0


@pytest.mark.parametrize(
    ("tenant", "limits", "fault", "limit", "reason"),
    [
        (None, {"tokens": "10/min"}, Fault.RESTING, "tokens", "its `tokens` of 10/min"),
        (
            "a",
            {"tokens": "10/min"},
            Fault.RESTING,
            "tenant_rate",
            "the tenant's `tokens` of 10/min",
        ),
        ("a", {"spend": ["9/min", "1/min"]}, Fault.BUDGET, "", "the tenant's `spend` of $1/min"),
    ],
)
def test_a_refusal_says_whose_limit_it_is_and_when_there_is_room(
    tenant, limits, fault, limit, reason
):
    own, cost = account(tenant, **limits), Cost(10, 1)
    use(own, cost)
    assert own.refusal(cost, patience=50, now=20, low=False) is None
    refused = own.refusal(cost, patience=30, now=20, low=False)
    assert (refused.fault, refused.limit, refused.reason) == (fault, limit, f"{reason} is used up")
    assert (refused.tenant_only, round(refused.retry_after)) == (tenant is not None, 41)


def test_a_budget_that_running_calls_hold_is_waited_for_and_one_that_they_used_is_refused():
    own, half = account("a", spend="2/day"), Cost(0, 1)
    first, second = own.reserve(half, 0), own.reserve(half, 0)
    assert own.spent(half, 0, 100) is own.refusal(half, 5, 100, low=False) is None
    assert 0 < own.wait(half, 100, low=False) < 1
    refused = own.refusal(half, 0, 100, low=False)
    assert (refused.reason.endswith("held by running calls"), refused.retry_after) == (True, 1)
    first(half, 101)
    assert own.spent(half, 0, 102) is None
    assert own.spent(Cost(0, 1.5), 0, 102).tenant_only
    second(Cost(0, 5), 103)
    assert own.spent(half, 0, 103).retry_after > 86_000
    assert (own.spent(NOTHING, 0, 103), own.wait(NOTHING, 103, low=False)) == (None, 0)
    assert (own.is_idle(104), own.is_idle(90_000)) == (False, True)


def test_an_account_is_kept_while_a_call_that_outlasts_its_period_runs():
    own = account("a", tokens="10/s")
    settle = own.reserve(Cost(5), 0)
    assert not own.is_idle(100)
    settle(NOTHING, 100)
    assert own.is_idle(100)


def test_the_limit_that_is_furthest_from_having_room_decides():
    own = account(tokens=["10/min", "10/s"])
    use(own, Cost(10))
    assert "10/min" in own.refusal(Cost(1), 5, 0, low=False).reason
    own = account(tokens=["10/s", "100/min"], spend="1/hour")
    use(own, Cost(10, 1))
    assert own.refusal(Cost(1, 1), 5, 0, low=False).fault is Fault.BUDGET


@pytest.mark.parametrize(
    ("rate", "tokens", "low", "waits"),
    [
        ("1000/min", 100, True, True),
        ("1000/min", 100, False, False),
        ("1000/min", 600, True, False),
        ("1000/day", 100, True, False),
    ],
)
def test_only_small_calls_of_low_priority_are_spread_over_a_minute(rate, tokens, low, waits):
    own = account(tokens=rate)
    use(own, Cost(200))
    assert (own.wait(Cost(tokens), 0, low=low) > 0) is waits


class KeptElsewhere(Window):
    """As a shared window whose last part another process has taken and not used."""

    def wait(self, amount, now, *, low=False):
        return 0.1


def test_a_budget_whose_rest_another_process_keeps_is_waited_for_only_briefly():
    own, cost = Account(None), Cost(0, 1)
    own.configure(TenantCap(spend="10/day"), lambda _, rate: KeptElsewhere(rate))
    settle = own.reserve(cost, 0)
    assert own.spent(cost, since=0, now=10) is None
    settle(cost, 10)
    assert own.spent(cost, since=0, now=11) is own.spent(cost, since=19, now=20) is None
    assert own.spent(cost, since=0, now=20).fault is Fault.BUDGET


def test_an_own_price_goes_by_the_exact_name_before_a_pattern_and_before_the_list():
    cheap, dear = Price(input=1, output=1), Price(input=2, output=4, request=0.5)
    prices = PriceList({"gpt-4*": cheap, "gpt-4o": dear}, None)
    found = [prices.of(model, "openai", 0) for model in ("gpt-4o", "gpt-4.1", "nobody-knows")]
    assert found == [[(0, dear)], [(0, cheap)], None]
    assert usd_of(dear, given=1e6, made=1e6) == 6.5


def test_usage_adds_up_by_model_and_a_tenants_models_are_bounded():
    table, usage = UsageTable(), SimpleNamespace(**dict.fromkeys(TOKEN_TYPES, 1))
    for model in [*range(12), 0]:
        row = table.row("a", str(model), is_named=False)[1]
        row.count(usage, None if model else 0.25, is_estimate=False)
        row.first_token.add(3)
    rows = {
        row.model: (row.calls, row.unpriced, row.usd, row.first_token) for row in table.frozen()
    }
    assert (len(rows), rows["0"], rows["(other)"]) == (11, (2, 0, 0.5, 3), (2, 2, 0, 3))
