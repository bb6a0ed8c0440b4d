import json
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner

from seawall._cli.main import main
from seawall._engine.admission import Admission

TRIP = """
[defaults]
slots = 4
queue = 4
timeout = "3s"

[dependency]
flights = { output = { schema = { type = "object" } } }
hotels = { protocol = "a2a", peers = ["http://127.0.0.1:1", "http://127.0.0.1:2"] }
search = { tools = "search_*" }

[plan.trip]
budget = { seconds = 1 }
essential = "flights"
supplementary = "stay"
"""
SAMPLES = """
duration = "2s"
branch.stay = "hotels"

[[sample]]
tool = "search_web"
latency = "20ms"
"""


@pytest.fixture
def drill(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def drill(config, *arguments, samples=SAMPLES):
        (tmp_path / "seawall.toml").write_text(config)
        (tmp_path / "drill.toml").write_text(samples)
        return CliRunner().invoke(main, ["drill", "drill.toml", *arguments])

    return drill


def rounds_of(result):
    found = json.loads(result.stdout)["rounds"]
    return {(one["dependency"], one["fault"]): one for one in found}


def test_walls_that_hold_pass_and_the_control_goes_red(drill):
    result = drill(TRIP, "--json")
    rounds = rounds_of(result)
    assert (result.exit_code, len(rounds)) == (0, 1 + 3 * 8)
    for (victim, fault), one in rounds.items():
        hurt = {name for name, own in one["dependencies"].items() if own["effect"] != "fine"}
        if "no walls" in fault:
            assert (hurt, one["peak"] > 4) == ({"flights", "hotels", "search"}, True)
        elif victim is not None:
            plan = {"flights": "fails", "hotels": "degrades", "search": "fine"}[victim]
            assert (hurt, one["plans"]["trip"]["effect"]) == ({victim}, plan)
            assert one["peak"] == 4 if fault in ("hang", "latency") else one["peak"] <= 4
    assert "set its `output`" in rounds["search", "malformed"]["warnings"][0]
    assert "invalid_output" in rounds["flights", "malformed"]["dependencies"]["flights"]["outcomes"]
    assert drill(TRIP, "--json").stdout == result.stdout
    first = "dependency fault dependencies plans peak slots drain breaches doubts warnings verdict"
    assert rounds["search", "hang"].keys() >= set(first.split())  # As first released.


@pytest.mark.parametrize(
    ("config", "samples", "breach"),
    [
        ('mode = "observe"' + TRIP, SAMPLES, "calls ran at once on 4 slots"),
        (TRIP, "shared = 8" + SAMPLES, "search fails too"),
        (
            TRIP.replace("queue", 'pool = "db"\nqueue') + "[pool.db]\nsize = 8",
            SAMPLES,
            "both sit on the pool db",
        ),
        (
            TRIP.replace("protocol =", 'fallback = "search", protocol ='),
            SAMPLES.replace("20ms", "700ms"),
            "the work passed on to search harms its own callers",
        ),
    ],
    ids=["observe mode", "small process", "small pool", "flooded fallback"],
)
def test_a_breach_exits_1_and_is_in_every_report(drill, tmp_path, config, samples, breach):
    reports = ["--junit", "r.xml", "--html", "r.html"]
    result = drill(config, "--only", "hotels", "--fault", "hang", *reports, samples=samples)
    assert result.exit_code == 1
    suite = ElementTree.parse(tmp_path / "r.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures")) == ("3", "1")
    page = (tmp_path / "r.html").read_text()
    for report in (result.stdout, suite.find("testcase/failure").text, page):
        assert breach in report


@pytest.mark.parametrize(
    ("config", "samples", "warning"),
    [
        (TRIP, SAMPLES, "any number of slots passes"),
        (TRIP.replace("seconds = 1", ""), SAMPLES, "s when hotels hangs: give its budget"),
        (
            TRIP.replace("queue", "per_tenant.slots = 1\nqueue"),
            SAMPLES + "[[sample]]\ndependency = 'hotels'\ntenant = 'acme'",
            "did not fill the 4 slots of hotels",
        ),
    ],
    ids=["nothing shared", "no budget", "one capped tenant"],
)
def test_a_pass_says_what_it_leaves_open(drill, config, samples, warning):
    narrowed = ("--only", "hotels", "--fault", "hang")
    result = drill(config, *narrowed, samples=samples)
    assert result.exit_code == 0
    assert warning in result.stdout
    assert "warning" not in drill(TRIP, *narrowed, samples="shared = 16" + SAMPLES).stdout


def test_an_engine_that_leaks_slots_is_caught(drill, monkeypatch):
    finish = Admission.finish

    def leak(self, attempt, *rest):
        attempt.holds += 1
        return finish(self, attempt, *rest)

    monkeypatch.setattr(Admission, "finish", leak)
    assert "the slots did not drain" in drill(TRIP, "--fault", "error").stdout


@pytest.mark.parametrize(
    ("samples", "doubt"),
    [
        ('slack = "1h"\nmax_errors = 1' + SAMPLES, "nothing else suffered without the walls"),
        (SAMPLES.replace("20ms", "5s"), "with no fault, search gives"),
    ],
)
def test_a_drill_that_proves_nothing_is_inconclusive(drill, samples, doubt):
    result = drill(TRIP, "--only", "search", "--fault", "hang", samples=samples)
    assert result.exit_code == 1
    assert doubt in result.stdout
    assert result.stdout.splitlines()[-1].startswith("inconclusive")


def test_the_starter_config_passes_with_no_samples_and_touches_no_store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    CliRunner().invoke(main, ["init"])
    assert CliRunner().invoke(main, ["drill"]).exit_code == 0
    assert not (tmp_path / "seawall.db").exists()


def test_names_stay_text(drill, tmp_path):
    config = 'dependency."<b>[red]&".slots = 1'
    result = drill(config, "--html", "r.html", "--junit", "r.xml", samples="duration = 1")
    assert "<b>[red]&" in result.stdout
    assert "<b>" not in (tmp_path / "r.html").read_text()
    assert (
        ElementTree.parse(tmp_path / "r.xml").find(".//*[@classname='drill.<b>[red]&']") is not None
    )


@pytest.mark.parametrize(
    ("arguments", "samples", "message"),
    [
        ([], "[[sample]]\ndependency = 'hotel'", "sample[0]: no dependency is named 'hotel'; did"),
        ([], "[[sample]]\nrate = 1", "name its `dependency` or its `tool`"),
        ([], "branch.sty = 'hotels'", "did you mean 'stay'"),
        ([], "duration = 300\n[[sample]]\ntool = 'a'\nrate = 9000", "over 100,000 calls"),
        ([], "[[sample]]\ntool = 'a'\ntext = '${NO_SUCH_NAME}'", "NO_SUCH_NAME is not set"),
        (["--only", "serch"], "", "did you mean 'search'"),
        (["--duration", "soon"], "", "expected a duration"),
        (["--html", "seawall.toml"], "", "is an input"),
        (["--junit", "no/such/r.xml"], "", "no such folder"),
        (["--gateway", "127.0.0.1:1"], "", "go together"),
    ],
)
def test_bad_usage_exits_2_and_names_the_cause(drill, arguments, samples, message):
    result = drill(TRIP, *arguments, samples=samples)
    assert result.exit_code == 2
    assert message in result.stderr
