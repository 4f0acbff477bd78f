"""The HTML pages in a real browser."""

import io
import re

import numpy as np
import pytest
from PIL import Image
from support import EXAMPLE_PATH, make_coco, save_json

import deltastats
from deltastats.render.content.elements import TextTable, format_integer, format_percent
from deltastats.render.content.verdicts import build_report_verdicts
from deltastats.render.html import render_comparison_page, render_page
from deltastats.render.html.blocks import Page, PageSection, Preformatted, TableBlock

pytest_plugins = ["browser"]

CLASS_COUNT = 190
BY_CATEGORY = "$('#by-category ~ .interactive-table')"
PHONE_WIDTH = 390
PAGE_OVERFLOW = "$('html').scrollWidth - $('html').clientWidth"


@pytest.fixture(scope="module")
def report():
    """Many classes with long names; the first has no positives, and two boxes are broken."""
    names = [f"class {n} with a name that is far too long for a phone" for n in range(CLASS_COUNT)]
    data = make_coco(*([[9.0, 9, 40 + n, 60]] for n in range(CLASS_COUNT)), names=names)
    data["annotations"][-1]["bbox"] = [9.0, 9, 2, 2]
    data["images"][1]["file_name"] = "=cmd()"
    broken = [data["annotations"][n] | {"id": 900 + n, "bbox": [5.0, 5, 0, 7]} for n in (0, 1)]
    data["annotations"] += broken
    return deltastats.compute(data, preset="mmdet/faster-rcnn")


@pytest.fixture(scope="module")
def page(report):
    return report.to_html()


def apply_filter(browser, container, query):
    browser.run(f"""
        const input = {container}.querySelector('input');
        input.value = '{query}'; input.dispatchEvent(new Event('input'))""")


def count_rows(browser, container):
    """Return the displayed row count, and the number of visible rows."""
    return browser.run(f"""
        const rows = [...{container}.querySelector('tbody').rows].filter(row => row.offsetHeight);
        [{container}.querySelector('output').value, rows.length]""")


def click_copy(browser, container):
    """Click the first button in `container`, and return the content of the clipboard."""
    return browser.run(f"""
        const button = {container}.querySelector('button');
        navigator.clipboard.writeText('stale')
            .then(() => (button.click(), waitUntil(() => button.textContent === 'Copied')))
            .then(() => navigator.clipboard.readText())""")


def list_visible_cells(browser, section_id, selector):
    """Return the text of the cells after a section's heading that need no horizontal scrolling."""
    return browser.run(f"""
        const table = $$('#{section_id} ~ * table').find(table => table.offsetHeight);
        [...table.querySelectorAll('{selector}')]
            .filter(cell => cell.getBoundingClientRect().right <= {PHONE_WIDTH})
            .map(cell => cell.textContent)""")


def test_the_page_is_self_contained(page):
    links = re.findall(r'(?:src|href)="([^"]*)', page)
    assert links and all(url.startswith(("data:", "#")) for url in links)


def test_the_verdicts_lead_and_the_weights_follow(browser, page, report):
    browser.open(page)
    verdicts = browser.run("$$('header .card p:first-child').map(p => p.textContent)")
    assert verdicts == [verdict.text for verdict in build_report_verdicts(report)]
    headings = browser.run("$$('h2').map(h => h.textContent)")
    assert headings[:4] == ["Weights", "Findings", "Boxes with findings", "Histograms"]
    assert browser.run("$$('nav a').map(a => $(a.hash).textContent)") == headings


def test_each_term_is_defined_once_in_the_first_section_that_uses_it(page):
    terms = re.findall("<dt>(.*?):</dt>", page)
    assert len(terms) == len(set(terms)) and "<dt>" not in page.partition("<main")[0]
    sections = page.partition("<script")[0].split("<h2")[1:]
    for term in ("forced", "unmatched", "anchor recall", "RMS"):
        first = next(text for text in sections if re.search(rf"[ >]{term}[ <,.:]", text, re.I))
        assert f"<dt>{term}:</dt>" in first


@pytest.mark.parametrize("width", [1280, PHONE_WIDTH])
def test_the_page_fits_and_its_charts_draw(browser, page, width):
    browser.open(page, width=width)
    assert browser.run(PAGE_OVERFLOW) == 0
    drawn = browser.run("$$('img').map(image => image.naturalWidth > 0 && image.width > 300)")
    assert drawn == [True] * 10


def test_a_table_filters_counts_and_sorts(browser, page):
    browser.open(page)
    for query, expected in (
        ("100% PHONE –", ["1 of 190 rows", 1]),
        ("nothing", ["0 of 190 rows", 0]),
        ("", ["190 rows", CLASS_COUNT]),
    ):
        apply_filter(browser, BY_CATEGORY, query)
        assert count_rows(browser, BY_CATEGORY) == expected

    ascending, descending = browser.run(f"""
        const table = {BY_CATEGORY}.querySelector('table');
        const column = () => [...table.tBodies[0].rows].map(row => row.cells[7].textContent);
        [1, 2].map(() => (table.querySelectorAll('th button')[7].click(), column()))""")
    assert ascending.pop() == descending.pop() == "–"
    ascending, descending = list(map(float, ascending)), list(map(float, descending))
    assert ascending == sorted(ascending) == descending[::-1] != descending


def test_a_table_sorts_by_value_and_not_by_its_text(browser):
    counts = [1129, None, 5, 20_000]
    rows = [["", format_integer(n), format_percent(n and n / 20_001)] for n in counts]
    section = PageSection("Table", [TableBlock(TextTable("", ["", "boxes", "recall"], rows))])
    browser.open(render_page(Page("", [], [], [], [section])))
    for column, expected in ((1, ["5", "1,129", "20,000"]), (2, ["under 1%", "6%", "over 99%"])):
        actual = browser.run(f"""
            $$('th button')[{column}].click();
            $$('tbody tr').map(row => row.cells[{column}].textContent)""")
        assert actual == [*expected, "–"]


def test_a_group_with_no_positives_shows_dashes(browser, page):
    browser.open(page)
    worst = browser.run(f"[...{BY_CATEGORY}.querySelector('tbody tr').cells].map(c => c.innerText)")
    assert worst[1:] == ["100%", "0%", "1", "0", "–", "–", "–", "–"]


def test_a_phone_keeps_the_name_in_view(browser, page):
    browser.open(page, width=PHONE_WIDTH)
    scrolled, name, last = browser.run(f"""
        const frame = {BY_CATEGORY}.querySelector('.scroll');
        frame.scrollLeft = 9999;
        const cells = [...frame.querySelector('tbody tr').cells];
        const span = cell => ['left', 'right'].map(side => cell.getBoundingClientRect()[side]);
        [frame.scrollLeft, span(cells[0]), span(cells.at(-1))]""")
    assert scrolled > 0
    assert 0 <= name[0] < name[1] < last[0] < last[1] <= PHONE_WIDTH


def test_a_phone_shows_the_main_columns_and_hints_at_the_others(browser, page):
    browser.open(page, width=PHONE_WIDTH)
    assert "1/σ" in list_visible_cells(browser, "weights", "td")
    assert "dh" in list_visible_cells(browser, "weights", "th")
    assert "unmatched" in list_visible_cells(browser, "by-category", "th")
    assert "finding" in list_visible_cells(browser, "boxes-with-findings", "th")
    states = browser.run("""
        const getState = scroller => [
            scroller.scrollWidth > scroller.clientWidth,
            scroller.previousElementSibling.offsetHeight > 0,
        ];
        waitUntil(() => $('.scroll-hint:not([hidden])'))
            .then(() => $$('main > * > .scroll').map(getState))""")
    assert set(map(tuple, states)) == {(True, True), (False, False)}


def test_sorting_scrolls_to_the_first_row_and_keeps_the_column(browser, page):
    browser.open(page, width=PHONE_WIDTH)
    position = browser.run(f"""
        const scroller = {BY_CATEGORY}.querySelector('.scroll');
        scroller.scrollTo(40, 900);
        scroller.querySelectorAll('th button')[4].click();
        [scroller.scrollLeft, scroller.scrollTop]""")
    assert position == [40, 0]


def test_the_filter_applies_after_back(browser, page):
    browser.open(page)
    apply_filter(browser, BY_CATEGORY, "class 17")
    expected = count_rows(browser, BY_CATEGORY)
    browser.run("window.isSameDocument = true")
    browser.open("<!doctype html><title>Another page</title>")
    browser.go_back()
    browser.run(f"waitUntil(() => {BY_CATEGORY}.querySelector('tr[hidden]'))")
    assert not browser.run("window.isSameDocument")
    assert count_rows(browser, BY_CATEGORY) == expected != ["190 rows", CLASS_COUNT]


def test_the_size_groups_are_defined(page):
    assert "under 32×32, from 32×32 to under 96×96" in page.partition('id="by-size"')[2]


def test_a_command_is_copied(browser, page):
    browser.open(page)
    assert browser.run("$$('pre').every(pre => pre.nextElementSibling.matches(':not([hidden])'))")
    command = click_copy(browser, "$('header .code-block')")
    assert command == "deltastats fix data --preset mmdet/faster-rcnn --output clean.json"


def test_without_the_clipboard_api_the_text_is_shown_selected(browser):
    browser.open(render_page(Page("", [], [], [Preformatted("a <b>\n")], [])))
    selected = browser.run("""
        Object.defineProperty(navigator, 'clipboard', {value: undefined});
        $('.code-block button').click();
        const {value, selectionStart, selectionEnd} = document.activeElement;
        value.slice(selectionStart, selectionEnd)""")
    assert selected == "a <b>\n"


@pytest.fixture(scope="module")
def tuning():
    options = {"preset": "mmdet/retinanet", "anchor_ratios": [0.2, 0.25, 0.3], "augment": False}
    return deltastats.tune(EXAMPLE_PATH, **options)


def test_the_tuning_page_has_the_snippet(browser, tuning):
    browser.open(tuning.to_html(), width=PHONE_WIDTH)
    assert browser.run(PAGE_OVERFLOW) == 0
    assert click_copy(browser, "$('#config + .code-block')") == tuning.export("mmdet")
    assert "unmatched" in list_visible_cells(browser, "coverage", "th")
    assert "small, medium, large:" in browser.run("$$('dt').map(term => term.textContent)")


def test_the_filtered_boxes_are_copied_as_text(browser, page):
    browser.open(page)
    container = "$('#boxes-with-findings ~ .interactive-table')"
    apply_filter(browser, container, "degenerate")
    copied = click_copy(browser, container)
    header, first, second = (line.split("\t") for line in copied.splitlines())
    assert header == ["image", "finding", "severity", "annotation", "class", "x", "y", "w", "h"]
    assert first[:4] + first[5:] == ["1.jpg", "degenerate-box", "error", "900", "5", "5", "0", "7"]
    assert second[0] == "'=cmd()"


def test_tables_print_whole_and_in_light_colours(browser, page):
    paper_width = 718  # A4 inside Chromium's margins.
    browser.open(page, width=paper_width)
    browser.emulate_media(dark=True, medium="print")
    browser.run("dispatchEvent(new Event('beforeprint'))")
    assert browser.run("$$('details').every(part => part.open)")
    assert browser.run("""
        $$('table:not(.narrow-layout *)').every(table => {
            const [bounds, frame] = [table, table.parentNode].map(e => e.getBoundingClientRect());
            return bounds.height > 0 && bounds.bottom <= frame.bottom + 1
                && bounds.right <= frame.right + 1;
        })""")
    assert browser.run("getComputedStyle(document.body).backgroundColor") == "rgb(255, 255, 255)"
    browser.run("dispatchEvent(new Event('afterprint'))")
    assert not browser.run("$$('details').some(part => part.open)")


@pytest.mark.parametrize("part", [".verdicts .card", ".charts img"])
def test_the_dark_scheme_has_light_text_on_a_dark_background(browser, page, part):
    def measure_brightness(dark):
        browser.open(page)
        browser.emulate_media(dark=dark)
        grey = np.asarray(Image.open(io.BytesIO(browser.take_screenshot(part))).convert("L"))
        return np.median(grey), grey.max() if dark else grey.min()

    background, text = measure_brightness(dark=False)
    assert background > 230 and text < 60
    background, text = measure_brightness(dark=True)
    assert background < 50 and text > 200


def test_the_comparison_shows_both_sides_in_full(browser, tmp_path):
    names = [f"class {n}" for n in range(12)]
    sizes = np.random.default_rng(0).uniform(60, 70, (40, len(names), 2)).tolist()

    def save_side(directory, factor, last_class, broken):
        images = (
            [[50.0 * n, 9, w * factor, h * factor] for n, (w, h) in enumerate(image_sizes)]
            for image_sizes in sizes
        )
        data = make_coco(*images, names=[*names[:-1], last_class])
        data["annotations"][0]["bbox"] = broken
        (tmp_path / directory).mkdir()
        return save_json(tmp_path / directory / "_annotations.coco.json", data)

    first, second = (
        save_side("v1", 1, "old", [9.0, 9, 0, 0]),
        save_side("v2", 0.5, "new", [900.0, 9, 9, 9]),
    )
    comparison = deltastats.compare(first, second, preset="mmdet/retinanet")
    browser.open(render_comparison_page(comparison), width=PHONE_WIDTH)
    assert browser.run(PAGE_OVERFLOW) == 0
    title = browser.run("$('h1').innerText")
    assert "A: v1/_annotations.coco.json" in title and "B: v2/_annotations.coco.json" in title

    assert browser.run("$('header .card').innerText").startswith("B's boxes are 0.50× as large")
    assert browser.run("$('h2').textContent") == "Histograms"

    def get_rows(label):
        return browser.run(f"""
            $$('table[aria-label*="{label}"] tbody tr')
                .map(row => [...row.cells].map(cell => cell.innerText))""")

    assert {f"category {name}" for name in names[:-1]} <= {row[0] for row in get_rows("groups")}
    assert get_rows("one side") == [["old", "A", "40"], ["new", "B", "40"]]
    errors = browser.run("$$('h2[id^=errors] + .error b').map(b => b.textContent)")
    assert errors == ["error degenerate-box", "error outside-image"]
