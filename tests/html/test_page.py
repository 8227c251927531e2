import json
from html.parser import HTMLParser

import pytest

from probelink.html import render_json, render_page, render_script, render_table

pytestmark = pytest.mark.quick

MARKUP = '</title></SCRIPT><!--<script><b class="x">&amp; $name {name}'


class ElementCollector(HTMLParser):
    """Collects the tag and the direct text of each element, in document order."""

    def __init__(self):
        super().__init__()
        self.elements = []

    def handle_starttag(self, tag, attributes):
        self.elements.append([tag, ""])

    def handle_data(self, text):
        if self.elements:
            self.elements[-1][1] += text


def parse_elements(markup):
    collector = ElementCollector()
    collector.feed(markup)
    collector.close()
    return [(tag, text.strip()) for tag, text in collector.elements]


def test_page_escapes_the_title_and_appends_the_stylesheet_to_the_base():
    elements = parse_elements(render_page(title=MARKUP, stylesheet="p { color: red; }", body="<p>text</p>"))
    assert [tag for tag, _ in elements] == ["html", "head", "meta", "meta", "title", "style", "body", "p"]
    text_by_tag = dict(elements)
    assert (text_by_tag["title"], text_by_tag["p"]) == (MARKUP, "text")
    assert "color-scheme: light dark" in text_by_tag["style"]
    assert text_by_tag["style"].endswith("p { color: red; }")


def test_json_containing_markup_round_trips():
    value = {MARKUP: [MARKUP, "größe", "\udcff"]}
    [(tag, text)] = parse_elements(render_json("data", value))
    assert (tag, json.loads(text)) == ("script", value)
    assert "<" not in text


def test_script_escapes_only_the_sequences_that_can_end_the_element():
    source = 'if (x < y) log("<b></SCRIPT><!--<script>");'
    expected = r'if (x < y) log("<b>\x3C/SCRIPT>\x3C!--\x3Cscript>");'
    assert parse_elements(render_script(source)) == [("script", expected)]


def test_table_cells_are_escaped():
    elements = parse_elements(render_table([MARKUP], [[MARKUP]]))
    assert elements == [("table", ""), ("tr", ""), ("th", MARKUP), ("tr", ""), ("td", MARKUP)]
