"""The dashboard in a real browser."""

import re
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager
from urllib.parse import urldefrag

import httpx
from playwright.sync_api import expect

from seawall._console.app import _Api
from seawall._engine.api import Override
from tests.console.browser import dashboard
from tests.console.conftest import STORE, TOKEN, crash, hold
from tests.services.review.conftest import wait_until

HOSTILE = '<img src=x onerror="window.hit=1"><script>window.hit=1</script>\'"'
BACKGROUND = "getComputedStyle(document.body).backgroundColor"
CONFIG = f"""{STORE}
admin.token = "{TOKEN}"
[dependency.hotels]
peers = ["http://a.test/<b>", "http://b.test"]
[dependency.parse]
quarantine = true
[dependency.search]
slots = 4
"""


@contextmanager
def command(*words):
    """Runs until it has printed a link, which this gives; Ctrl-C must then end it quietly."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-m", "seawall", *map(str, words)], **pipes) as process:
        try:
            yield re.search(r"http\S+", process.stdout.readline())[0]
            process.send_signal(signal.SIGINT)
            assert (process.communicate(timeout=60)[1], process.returncode) == ("", 0)
        finally:
            process.kill()


def test_it_follows_the_sickest_dependency_and_says_when_it_is_stale(site, page):
    wall = site.wall(CONFIG)
    with dashboard(site) as url:
        page.goto(url)
        expect(page.locator("#verdict")).to_have_text("3 idle")
        expect(page.locator("#detail tbody")).to_contain_text("http://a.test/<b>")
        for _ in range(6):
            wall["search"].attempt_sync(crash)
        expect(page.locator("#detail h2")).to_have_text("search")
        expect(page.locator(".finding")).to_contain_text("Call its owner")
        expect(page).to_have_title("1 down · Seawall")
        expect(page.locator("path.line").first).to_have_attribute("d", re.compile(r"^M[\d.,L]+h0$"))
        page.locator("#list button", has_text="parse").click()
        expect(page.locator("svg.chart").first).to_have_attribute(
            "aria-label", re.compile("in use 0")
        )
        light = page.evaluate(BACKGROUND)
        if page.context.browser.browser_type.name == "chromium":  # Firefox cannot pretend.
            page.emulate_media(color_scheme="dark")
            assert page.evaluate(BACKGROUND) != light
            page.emulate_media(color_scheme="light")
        page.get_by_role("button", name="Light or dark").click()
        assert page.evaluate(BACKGROUND) != light
    expect(page.locator("#offline")).to_contain_text("Not updating")
    expect(page).to_have_title("Not updating · Seawall")


def test_a_server_that_has_frozen_is_not_taken_for_good_news(site, page, monkeypatch):
    site.wall(CONFIG)
    asked, thawed = threading.Event(), threading.Event()
    page.clock.install()
    with dashboard(site) as url:
        page.goto(url)
        expect(page.locator("#verdict")).to_have_text("3 idle")
        status = _Api.status
        monkeypatch.setattr(
            _Api, "status", lambda api: (asked.set(), thawed.wait(30), status(api))[-1]
        )
        assert asked.wait(30)
        page.clock.fast_forward(4000)
        expect(page.locator("#offline")).to_contain_text("The server does not answer")
        thawed.set()
        expect(page.locator("#offline")).to_be_hidden()


def test_an_override_by_keyboard_alone(site, page):
    wall, keys = site.wall(CONFIG), page.keyboard
    with dashboard(site) as url:
        page.goto(url)
        expect(page.locator("#list button")).to_have_count(3)
        for key in ("/", "ArrowDown", "ArrowDown", "ArrowDown"):
            keys.press(key)
        for _ in range(6):  # The list is sorted again, and the focus stays with its dependency.
            wall["search"].attempt_sync(crash)
        expect(page.locator("#list button").first).to_contain_text("failing")
        expect(page.locator("#list button").first).to_be_focused()
        keys.press("Tab")
        keys.press("Enter")
        keys.type("not the token\n")
        expect(page.locator("#token-dialog .error")).to_contain_text("needs the admin token")
        keys.press("Control+a")
        keys.type(f"{TOKEN}\n")
        expect(page.locator("#override-title")).to_have_text("Override search")
        for text in ("", "", "9", "3", "60 per minute", "2s", ""):
            keys.type(text)
            keys.press("Tab")
        keys.type("Ana\n")
        pinned = Override(slots=9, limit=3, rate=((60, 60),), timeout=2)
        wait_until(lambda: wall._runtime.dep("search").overridden == pinned)
        words = "search: limit = 3, rate = 60/min, slots = 9, timeout = 2 s for another 60 min"
        expect(page.locator("#banners")).to_contain_text(f"{words}. By Ana")
        expect(page.locator(".facts")).to_contain_text("Limit3 pinned")
        for key in ("/", "Shift+Tab", "Enter"):
            keys.press(key)
        expect(page.locator("#clear-title")).to_have_text("End all overrides on search")
        keys.type("it is mended\n")
        expect(page.locator("#banners")).to_be_empty()
        expect(page.locator("#audit tbody tr").first).to_contain_text("Anaoverride clear")


def test_hostile_text_stays_text_and_a_held_input_is_released(site, page):
    wall, done = site.wall(CONFIG), threading.Event()
    with wall.tenant(f"{HOSTILE}\u202e"):
        hold(wall, "parse", f"PAYLOAD {HOSTILE}")

    def call():
        with wall.tenant(HOSTILE):
            wall[HOSTILE].options(skill=f"skill {HOSTILE}").call_sync(done.wait, 60)

    threading.Thread(target=call).start()
    wall._runtime.dep("hotels").admission.router.peers[0].identity = HOSTILE
    site.run("override", "search", "--slots", "2", "--reason", HOSTILE)
    with dashboard(site) as url:
        page.goto(f"{url}#token={TOKEN}")
        for name, shown in (HOSTILE, f"skill {HOSTILE}"), ("hotels", HOSTILE):
            page.locator("#list button", has_text=name).click()
            expect(page.locator("#detail")).to_contain_text(shown)
        done.set()
        for where in ("#banners", "#audit"):
            expect(page.locator(where)).to_contain_text(HOSTILE)
        expect(page.locator("#review")).to_contain_text(HOSTILE + r"\u{202e}")
        page.locator("#failures select").select_option("parse")
        expect(page.locator("#failure-rows")).to_contain_text(HOSTILE + r"\u{202e}")
        assert TOKEN not in page.url
        for path in ("status", "review"):
            assert "PAYLOAD" not in page.request.get(f"{url}api/{path}").text()
        page.get_by_role("button", name="Open", exact=True).click()
        expect(page.locator("#record")).to_contain_text("PAYLOAD <img src=x")
        assert page.evaluate("[window.hit, document.images.length, document.scripts.length]") == [
            None,
            1,
            1,
        ]
        page.locator("#record-dialog [name=by]").fill(HOSTILE)
        page.once("dialog", lambda question: question.dismiss())
        page.get_by_role("button", name="Replay").click()
        expect(page.locator("#record-dialog .error")).to_contain_text("not idempotent")
        page.get_by_role("button", name="Release").click()
        expect(page.locator("#review")).to_contain_text("Nothing waits")
    with wall.tenant(f"{HOSTILE}\u202e"):
        wait_until(
            lambda: wall["parse"].attempt_sync(crash, f"PAYLOAD {HOSTILE}").status == "failed"
        )


def test_another_site_can_neither_act_nor_read(site, browser, hook):
    site.wall(CONFIG)
    script = """async ([url, token]) => {
        const body = JSON.stringify({name: "search", breaker: "open"});
        const headers = {authorization: `Bearer ${token}`};
        const tries = await Promise.allSettled([
            fetch(`${url}api/overrides`, {method: "POST", body, mode: "no-cors"}),
            fetch(`${url}api/overrides`, {method: "POST", body, headers}),
            fetch(`${url}api/status`),
        ]);
        return tries.slice(1).map((one) => one.status);
    }"""
    with dashboard(site) as url, browser.new_page() as page:
        page.goto(f"{url}#token={TOKEN}")
        page.goto(hook.url)
        assert page.evaluate(script, [url, TOKEN]) == ["rejected", "rejected"]
    assert site.json("override", "--audit") == []


def test_the_command_makes_a_token_and_refuses_strange_hosts(site):
    site.wall(STORE)
    words = (
        "dashboard",
        "--listen",
        "127.0.0.1:0",
        "--allow-host",
        "https://Ops.test:8082",
        "--config",
        site.path,
    )
    with command(*words) as link, httpx.Client(trust_env=False, timeout=30) as http:
        url, fragment = urldefrag(link)
        bearer = {"authorization": f"Bearer {fragment.removeprefix('token=')}"}
        asked = ({}, bearer, bearer | {"host": "ops.test"}, bearer | {"host": "rebound.test"})
        assert [http.get(f"{url}api/audit", headers=h).status_code for h in asked] == [
            401,
            200,
            200,
            421,
        ]


def test_the_demo_on_the_dashboard(page):
    with command("demo", "--dashboard") as link:
        page.goto(link)
        expect(page.locator("#list b")).to_have_count(3)
        expect(page.locator("#list")).to_contain_text(re.compile(r"[1-9]\d*/\d+ slots"))
        expect(page.locator("#lock")).to_have_text("Lock actions")
