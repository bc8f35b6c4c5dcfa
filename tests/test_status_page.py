"""The status page in a real browser, and the same figures in the terminal."""

import io
import time

import pytest
from rich.console import Console

from llmtrace._cli.summary import print_phases, print_waterfall
from llmtrace._serve.page import render
from llmtrace._serve.snapshot import Series, Snapshot
from llmtrace._sinks import catalog
from llmtrace._sinks.status import Bar, InFlight, Status, Waterfall
from llmtrace._sinks.store import Histogram
from llmtrace.testing import Reply
from tests.serving import open_lab
from tests.support import eventually, program

MARKUP = "\"'><img src=x onerror=\"document.title='run'\"><script>document.title='run'</script>"
QUIET_CHROMIUM = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"), args=QUIET_CHROMIUM)


@pytest.fixture
def tab(browser):
    with browser.new_context(viewport={"width": 1280, "height": 900}) as context:
        yield context.new_page()


def troubled_request(name="chat", age=0):
    """Ten seconds: stage 1, connect 1, provider 2, retry 3, tools 2, unaccounted 1."""
    waits = (("connect", 1.0), ("first token", 2.0))
    bars = (
        Bar(name, "budget", 0, 0, 10, "ok"),
        Bar("load history", "stage", 1, 0, 1, "ok"),
        Bar(name, "model", 1, 1, 3, "first_token_timeout", phases=waits),
        Bar("backoff", "backoff", 1, 4, 1, "ok", note=name),
        Bar(name, "model", 1, 5, 2, "ok", attempt=2),
        Bar("search", "tool", 1, 7, 2, "ok"),
        Bar("lookup", "tool", 1, 7, 1, "ok"),
    )
    flags = ("retried", "warned")
    return Waterfall(name, "r", name, time.time() - age, 10, "ok", bars, flags, 12, 8.4, ((9, 1),))


def with_calls(model, *durations):
    histogram = Histogram(catalog.SECONDS_BUCKETS)
    for seconds in durations:
        histogram.observe(seconds)
    labels = ("openai", model, "agent")
    calls = Series(catalog.CALLS.name, (*labels, "true", "ok", "false"), [len(durations)])
    return Snapshot([calls, Series(catalog.DURATION.name, labels, list(histogram.cells))])


def printed(function, subject):
    console = Console(file=io.StringIO(), width=80)
    function(subject, console)
    return console.file.getvalue()


def test_real_traffic_shows_with_markup_in_a_models_name_as_text(tab, tmp_path):
    with open_lab(tmp_path) as lab:
        puppet = lab.puppet("import threading")
        lab.provider.script(Reply(), Reply(status=500), Reply(fault="stall"))
        puppet.do(f"call(2, {MARKUP!r})")
        puppet.do(f"threading.Thread(target=call, args=(1, {MARKUP!r})).start()")
        eventually(lambda: 'wait">first token' in lab.scrape("/"))
        asked, complaints = [], []
        tab.on("request", lambda request: asked.append(request.url))
        tab.on("console", lambda message: complaints.append(message.text))
        tab.goto(f"http://127.0.0.1:{lab.port}/")
    for section in ("#models", "#flagged", "#in-flight"):
        assert MARKUP in tab.inner_text(section)
    assert "1 server_error" in tab.inner_text(".card.provider")
    assert (tab.title(), tab.locator("script, img").count()) == ("llmtrace status", 0)
    assert (asked, complaints) == ([tab.url], [])


def test_markup_in_any_name_stays_text(tab):
    snapshot = Snapshot(processes=1)
    for family in vars(catalog).values():
        if hasattr(family, "label_names"):
            cells = [1.0] * (len(family.bounds) + 2 if family.bounds else 1)
            snapshot.series.append(Series(family.name, (MARKUP,) * len(family.label_names), cells))
    call = InFlight(MARKUP, MARKUP, MARKUP, MARKUP, 1, 2, MARKUP, 1)
    snapshot.status = Status((call,), (troubled_request(MARKUP + "\udce9"),))
    tab.set_content(render(snapshot))
    for section in ("#models", "#breakers", "#limits", "#steps", "#budgets", "#flagged"):
        assert MARKUP in tab.inner_text(section)
    assert tab.locator("script, img, [onerror]").count() == 0


def test_each_moment_of_a_recent_request_goes_to_one_suspect(tab):
    requests = (troubled_request(), troubled_request(age=3600))
    tab.set_content(render(Snapshot(status=Status(requests=requests))))
    shares = [text.replace("%", "% ") for text in tab.locator(".card .share").all_inner_texts()]
    assert shares == ["10% 1.00 s", "20% 2.00 s", "20% 2.00 s", "30% 3.00 s", "20% 2.00 s"]
    assert tab.inner_text(".card.worst h3").startswith("Retries")
    assert "1 first_token_timeout" in tab.inner_text(".card.provider")


def test_bars_and_marks_stand_where_their_times_say(tab):
    tab.set_content(render(Snapshot(status=Status(requests=(troubled_request(),)))))
    track = tab.locator(".track").first.bounding_box()
    expected = {
        ".first-token": 2,
        ".backoff": 4,
        ".warning": 8.4,
        ".unaccounted": 9,
        ".deadline": 12,
    }
    for selector, seconds in expected.items():
        left = tab.locator(f".chart {selector}").bounding_box()["x"]
        assert (left - track["x"]) / track["width"] * 12 == pytest.approx(seconds, abs=0.05)
    assert tab.inner_text(".chart .warning") == "70%"


def test_the_page_follows_the_colour_scheme_and_fits_a_phone(tab):
    snapshot = with_calls("m" * 200, 1.0)
    snapshot.status = Status(requests=(troubled_request("n" * 200),))
    tab.set_content(render(snapshot))
    light = tab.evaluate("getComputedStyle(document.body).backgroundColor")
    tab.emulate_media(color_scheme="dark")
    assert tab.evaluate("getComputedStyle(document.body).backgroundColor") != light
    tab.set_viewport_size({"width": 390, "height": 800})
    assert tab.evaluate("document.documentElement.scrollWidth") == 390


@pytest.mark.parametrize(("enforced", "is_alarm"), [("true", True), ("false", False)])
def test_only_an_enforced_open_breaker_heads_the_page(enforced, is_alarm):
    html = render(Snapshot([Series(catalog.BREAKER_STATE.name, ("agent/host/m", enforced), [2])]))
    assert ("refusing calls:</b> agent/host/m" in html) == is_alarm
    assert 'bad">open<' in html


def test_an_empty_page_says_so():
    assert "No model call has finished yet." in render(Snapshot())


def test_a_few_calls_get_an_exact_mean_and_no_percentile():
    snapshot = with_calls("m", 1.01, 1.03, 1.05)
    for text in (render(snapshot), printed(print_phases, snapshot)):
        assert "1.03 s" in text
        assert "p95" not in text


@pytest.mark.parametrize(
    ("durations", "tail"),
    [
        ([0.1] * 94 + [1.2] * 6, "p95 1\N{EN DASH}1.5 s"),
        ([0.1] * 95 + [1.2] * 5, "p95 75\N{EN DASH}100 ms"),
        ([0.1] * 490 + [1000] * 10, "p99 > 900 s"),
    ],
)
def test_many_calls_get_the_range_that_holds_the_percentile(durations, tail):
    text = printed(print_phases, with_calls("m", *durations))
    assert tail in text
    assert "estimates" in text


def test_a_name_cannot_steer_the_terminal():
    name = "[red]\x1b[2J\udce9"
    assert "[red]?[2J?" in printed(print_phases, with_calls(name, 1))
    assert "\x1b" not in printed(print_waterfall, troubled_request(name))


def test_the_terminal_waterfall_has_a_row_for_each_step():
    heading, *rows = printed(print_waterfall, troubled_request()).splitlines()
    assert heading == "chat  10.0 s of 12.0 s  ok  retried  warned"
    labels = [row[:20].strip() for row in rows]
    assert labels[:5] == ["chat", "load history", "chat", "backoff", "chat #2"]
    assert labels[-2:] == ["unaccounted", "warning"]
    assert "first_token_timeout" in rows[2]
    assert rows[2].index("▒") < rows[2].index("░") < rows[3].index("·") < rows[4].index("█")
