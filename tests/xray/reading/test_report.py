"""Tests the report page in headless Chromium."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests.xray.reading.support import ENTER, EXIT, run_xray, write_basic_log, write_yaml_map

MARKUP = "</script><img src=x onerror=alert(1)> $title"
# Times are in microseconds. main (1000) calls walk (600), leaf (50) and the function named MARKUP (40).
# walk calls itself (400), and the recursive call calls leaf (100).
EVENTS = [(ENTER, 1, 0), (ENTER, 2, 100), (ENTER, 2, 200), (ENTER, 3, 300), (EXIT, 3, 400), (EXIT, 2, 600)]
EVENTS += [(EXIT, 2, 700), (ENTER, 3, 800), (EXIT, 3, 850), (ENTER, 4, 900), (EXIT, 4, 940), (EXIT, 1, 1000)]


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def open_report(browser, tmp_path):
    """Yield a function that generates and opens a report. Fail if the page requests a resource or raises an error."""
    page, errors = browser.new_page(offline=True), []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: request.url.endswith("page.html") or errors.append(request.url))

    def open_page(*arguments):
        run_xray("report", *arguments, "-o", tmp_path / "page.html")
        page.goto((tmp_path / "page.html").as_uri())
        return page

    yield open_page
    page.close()
    assert errors == []


@pytest.fixture
def page(open_report, tmp_path):
    log_path = write_basic_log(tmp_path / "<b>.xray", EVENTS, frequency=10**6)
    return open_report("-m", write_yaml_map(tmp_path / "map", "main", "walk", "leaf", MARKUP), log_path)


def get_column_texts(page, column_number):
    return page.locator(f"td:nth-child({column_number})").all_text_contents()


def get_frame_widths(page):
    """Return each frame's name and its width as a percentage of the root's, from top to bottom and left to right."""
    frames = [(frame.text_content(), frame.bounding_box()) for frame in page.locator(".frame").all()]
    frames.sort(key=lambda frame: (frame[1]["y"], frame[1]["x"]))
    return [(name, round(100 * box["width"] / frames[0][1]["width"])) for name, box in frames]


def test_clicking_a_header_sorts_the_table(page):
    assert page.locator("h1").text_content() == "<b>.xray"
    assert get_column_texts(page, 1) == ["walk", "main", "leaf", MARKUP]
    assert get_column_texts(page, 3) == ["500 µs · 50.0%", "310 µs · 31.0%", "150 µs · 15.0%", "40.0 µs · 4.0%"]
    page.get_by_role("button", name="Total").click()
    assert get_column_texts(page, 4)[:2] == ["1.00 ms · 100.0%", "600 µs · 60.0%"]
    page.get_by_role("button", name="Total").click()
    assert (get_column_texts(page, 1), get_column_texts(page, 2)) == (
        [MARKUP, "leaf", "walk", "main"],
        ["1", "2", "2", "1"],
    )


def test_clicking_a_frame_zooms_the_flame_graph(page):
    unzoomed_widths = [("all", 100), ("main", 100), ("walk", 60), ("leaf", 5), (MARKUP, 4), ("walk", 40), ("leaf", 10)]
    assert get_frame_widths(page) == unzoomed_widths
    page.get_by_title("400 µs").click()
    assert get_frame_widths(page) == [("all", 100), ("main", 100), ("walk", 100), ("walk", 100), ("leaf", 25)]
    page.locator(".frame", has_text="leaf").hover()
    assert page.locator("#details").text_content() == "100 µs (10.0%), 1 call: leaf"
    page.get_by_role("button", name="Reset zoom").click()
    assert get_frame_widths(page) == unzoomed_widths


def test_search_filters_the_table_and_highlights_frames(page):
    page.get_by_label("Find a function").fill("LEA")
    assert (get_column_texts(page, 1), page.locator(".match").all_text_contents()) == (["leaf"], ["leaf", "leaf"])


def test_log_of_a_killed_process_shows_a_warning(open_report, record_scenario):
    page = open_report(record_scenario("raise_sigkill", "native").log)
    assert sorted(get_column_texts(page, 1)) == ["leaf", "raise_sigkill"]
    assert "still open" in page.locator("#warnings").text_content()


def test_log_without_events_shows_zero_calls(open_report, tmp_path):
    assert "0 calls" in open_report(write_basic_log(tmp_path / "log", [])).locator("#summary").text_content()
