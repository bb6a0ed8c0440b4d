import json
import logging
import os
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from playwright.sync_api import sync_playwright

from seawall import ConfigError
from seawall._cli.main import main
from seawall._config.reader import parse_config
from seawall._sim import simulation
from seawall._sim.scenario import parse_rate, parse_scenario
from seawall._sim.summary import summarise
from tests.support.programs import require

EXAMPLE = Path(__file__).parents[2] / "examples" / "simulate"
PEERS = ["http://a", "http://b", "http://c"]
SMALL = """
duration = "2m"
backend.d.latency = { median = "1s", p99 = "3s" }
traffic = [{ dependency = "d", rate = 3 }]
fault = [{ dependency = "d", peers = 2, kind = "error", from = 30, until = 60 }]
"""


def run(settings=None, *, others=None, traffic=None, fault=None, backend=None):
    config = parse_config({"dependency": {"d": settings or {}} | (others or {})})
    data = {
        "duration": 100,
        "backend": dict.fromkeys(config.dependency, backend or {"latency": "1s"}),
        "traffic": {"dependency": "d", "rate": 2, "arrivals": "even"} | (traffic or {}),
        "fault": [{"dependency": "d"} | fault] if fault else [],
    }
    return summarise(simulation.simulate(config, parse_scenario(data, config)))


def test_a_key_in_a_peers_url_stays_out_of_the_report():
    summary = run({"peers": ["http://a/?key=SECRET"]}, fault={"kind": "error"})
    assert summary["events"][0]["peer"].startswith("http://a/?~")
    assert "SECRET" not in json.dumps(summary)


def outcomes(*args, **kwargs):
    return run(*args, **kwargs)["dependencies"]["d"]["outcomes"]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("seawall.toml").write_text(f"dependency.d.peers = {PEERS}")
    Path("small.toml").write_text(SMALL)
    return tmp_path


def seawall(*args):
    return CliRunner().invoke(main, [str(arg) for arg in args])


def test_the_example_shows_the_slow_peer_avoided_and_the_fallback_serving():
    done = seawall(
        "simulate", EXAMPLE / "scenario.toml", "--config", EXAMPLE / "seawall.toml", "--json"
    )
    slow, hang = json.loads(done.stdout)["faults"]
    assert slow["share_sent_to_it"] < 0.015
    assert hang["outcomes"] == {"fallback": hang["calls"]}


def test_a_seed_gives_identical_output_in_any_process(folder):
    def output(hash_seed, *args):
        command = [sys.executable, "-m", "seawall", "simulate", "small.toml", "--html", "r.html"]
        env = os.environ | {"PYTHONHASHSEED": hash_seed}
        done = subprocess.run([*command, *args], env=env, capture_output=True, check=True)
        return done.stdout, Path("r.html").read_bytes()

    first = output("1")
    assert b"d peer 2: error" in first[0]
    assert output("2") == first
    assert seawall("simulate", "small.toml", "--seed", 2).stdout != first[0].decode()


@pytest.mark.parametrize(
    ("fault", "status"),
    [
        ({"kind": "slow", "factor": 5}, "timeout"),
        ({"kind": "slow", "latency": "5s"}, "timeout"),
        ({"kind": "hang"}, "timeout"),
        ({"kind": "error"}, "failed"),
        ({"kind": "down"}, "failed"),
        ({"kind": "invalid"}, "invalid_output"),
        ({"kind": "throttle", "retry_after": "0.1s"}, "throttled"),
        ({"kind": "overloaded"}, "failed"),
        ({"kind": "declined"}, "failed"),
    ],
)
def test_each_fault_strikes_for_its_time_only(fault, status):
    settings = {"timeout": 2, "breaker": False, "retry": False}
    assert outcomes(settings, fault=fault | {"from": 10, "until": 20}) == {"ok": 180, status: 20}


def test_a_spent_key_rests_its_peer_beyond_the_fault():
    seen = outcomes({"max_rest": 30}, fault={"kind": "spent", "from": 10, "until": 11})
    assert 55 < seen["throttled"] < 65


def test_a_fault_may_strike_a_share_of_calls():
    seen = outcomes({"breaker": False}, fault={"kind": "error", "share": "25%"})
    assert 30 < seen["failed"] < 70


def test_the_walls_are_the_users_own():
    assert outcomes({"slots": 1, "wait": 0}, traffic={"rate": "90/min"}) == {"ok": 75, "busy": 75}
    assert "circuit_open" in outcomes(fault={"kind": "error"})
    assert outcomes(traffic={"budget": "500ms"}) == {"timeout": 200}
    skill = {"breaker": False, "skill": {"quick": {"timeout": 0.5}}}
    assert outcomes(skill, traffic={"skill": "quick"}) == {"timeout": 200}
    assert "busy" in outcomes({"per_tenant": {"slots": 1}}, traffic={"tenant": "acme"})


def test_observe_mode_refuses_nothing_and_a_hang_in_it_still_ends():
    summary = run({"mode": "observe", "slots": 1, "wait": 0})["dependencies"]["d"]
    assert summary["outcomes"] == {"ok": 200}
    assert summary["observed"]["busy"] > 100
    assert outcomes({"mode": "observe"}, fault={"kind": "hang"}) == {"unfinished": 200}


def test_calls_beyond_a_peers_capacity_wait_inside_it():
    summary = run({"slots": 500}, backend={"latency": 1, "capacity": 1})
    assert summary["dependencies"]["d"]["p99"] == pytest.approx(100, abs=2)


def test_cells_keep_a_fault_to_their_own_tenants():
    cells = {"x": {"peers": PEERS[:1]}, "y": {"peers": PEERS[1:]}}
    settings = {"cell": cells, "tenant": {"acme": {"cells": "y"}}}
    fault = {"kind": "error", "peers": "http://a/"}
    assert outcomes(settings, traffic={"tenant": "acme"}, fault=fault) == {"ok": 200}


def test_no_user_code_runs_and_nothing_is_logged(caplog):
    def fallback():
        raise AssertionError("the user's function ran")

    caplog.set_level(logging.DEBUG, "seawall")
    settings = {"fallback": fallback, "idempotent": True, "output": {"schema": int}}
    summary = run(settings, fault={"kind": "error", "from": 50})
    assert summary["dependencies"]["d"]["outcomes"] == {"ok": 100, "fallback": 100}
    assert "fallback function" in summary["not_simulated"][0]
    assert summary["events"]
    assert not caplog.records


def test_a_pile_of_calls_ends_the_simulation_with_advice(folder, monkeypatch):
    monkeypatch.setattr(simulation, "MAX_RUNNING", 2)
    done = seawall("simulate", "small.toml")
    assert (done.exit_code, "lower a `rate`" in done.stderr) == (2, True)


@pytest.mark.parametrize(
    "text",
    [
        *(2, "2", "2/s", "120/min", "120 per minute", "20/10s", "2 RPS", "2 calls/sec"),
        *("120 rpm", "7,200 an hour", "7.2k/h"),  # As in the config.
    ],
)
def test_rates_as_people_write_them(text):
    assert parse_rate(text) == pytest.approx(2)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"traffic": {"rate": "1,5/s"}}, r"traffic\[0\].rate: expected a rate"),
        ({"traffic": {"rate": "1/0s"}}, "expected a rate"),
        ({"traffic": {"rate": 0}}, "more than zero"),
        ({"traffic": {"rate": 1e6}}, "the limit is 1,000,000"),
        ({"traffic": {"dependency": "dd"}}, "no backend is named 'dd'; did you mean 'd'"),
        ({"traffic": {"form": 1}}, "unknown key; did you mean 'from'"),
        ({"fault": {"kind": "slow"}}, "either `factor` or `latency`"),
        ({"fault": {"kind": "hang", "peers": 2}}, "a number from 1 to 1"),
        ({"fault": {"kind": "hang", "peers": 1.5}}, "a peer's URL or its number"),
        ({"fault": {"kind": "hang", "from": "5m"}}, "not before the end"),
        ({"fault": {"kind": "hang", "from": 5, "until": 2}}, "later than `from`"),
        ({"backend": {"latency": {"median": 2, "p99": 1}}}, "p99 cannot be below the median"),
    ],
)
def test_a_bad_scenario_names_the_cause(keys, message):
    with pytest.raises(ConfigError, match=message):
        run(**keys)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["missing.toml"], "missing.toml: no such file"),
        (["small.toml", "--html", "nowhere/r.html"], "no such folder"),
        (["small.toml", "--html", "seawall.toml"], "would overwrite"),
        (["small.toml", "--config", EXAMPLE / "seawall.toml"], "no dependency named 'd'"),
    ],
)
def test_bad_usage_exits_with_2(folder, args, message):
    done = seawall("simulate", *args)
    assert (done.exit_code, message in done.stderr) == (2, True)


def test_the_report_fetches_nothing_keeps_names_as_text_and_fits_a_phone(folder):
    name = "<img src=x onerror=alert(1)>"
    Path("seawall.toml").write_text(f'dependency."{name}".peers = {PEERS}')
    Path("small.toml").write_text(SMALL.replace('"d"', f'"{name}"').replace(".d.", f'."{name}".'))
    assert seawall("simulate", "small.toml", "--html", "r.html").exit_code == 0
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=require("chromium"))
        page, fetched = browser.new_page(viewport={"width": 375, "height": 700}), []
        page.on("request", lambda request: fetched.append(request.url))
        page.goto(url := (folder / "r.html").as_uri())
        assert fetched == [url]
        assert page.locator("img, script").count() == 0
        assert page.get_by_role("heading", name=f"{name} over time").is_visible()
        by_peer = page.get_by_role("img", name="Attempts a second, by peer")
        assert (by_peer.locator(".line").count(), by_peer.locator(".band").count()) == (3, 1)
        assert page.evaluate("document.documentElement.scrollWidth") == 375
        browser.close()
