from itertools import islice, product
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from layoutrepro.core.errors import UserError
from layoutrepro.tables import markup
from layoutrepro.tables.data.sample import Sample
from layoutrepro.tables.grid import Cell, Section, Table, cell_positions
from layoutrepro.tables.markup import from_html, to_html
from layoutrepro.tables.otsl import from_otsl, to_otsl
from layoutrepro.tables.pointer.dataset import real_corpora
from layoutrepro.tables.pubtables import read_pubtables


@st.composite
def tiled_tables(draw):
    "A table made by laying rectangles on a grid, and where each was laid."
    columns, sections, positions, top = draw(st.integers(1, 5)), [], [], 0
    for tag in draw(st.sampled_from([["tbody"], ["thead", "tbody", "tbody", "tfoot"]])):
        rows = [[] for _ in range(draw(st.integers(1, 4)))]
        free = set(product(range(len(rows)), range(columns)))
        while free:
            r, c = min(free)
            room = next(n for n in range(1, columns + 1) if (r, c + n) not in free)
            height, width = draw(st.integers(1, len(rows) - r)), draw(st.integers(1, room))
            free -= set(product(range(r, r + height), range(c, c + width)))
            text = " ".join(draw(st.lists(st.text("a<>&\"';/bא\xa0", min_size=1, max_size=5), max_size=2)))
            rows[r].append(Cell(("<i>", *text, "</i>") if draw(st.booleans()) else text, height, width))
            positions.append((top + r, c))
        sections.append(Section(tag, rows))
        top += len(rows)
    return Table(sections), positions


@given(tiled_tables())
def test_positions_and_round_trips(tiled):
    table, positions = tiled
    assert cell_positions(table) == positions
    assert from_html(to_html(table)) == table
    assert from_otsl(*to_otsl(table)) == table


def test_real_tables_round_trip(real_data):
    read = read_pubtables(real_corpora(real_data)["pubtables"].sources)
    tables = [sample.table for sample in islice(read, 1000) if isinstance(sample, Sample)]
    assert len(tables) > 900 and all(from_html(to_html(table)) == table for table in tables)
    within_sections = [t for t in tables if all(cell.rowspan == 1 for cell in t.sections[0].rows[-1])]
    assert np.mean([from_otsl(*to_otsl(table)) == table for table in within_sections]) > 0.99


@pytest.mark.parametrize(
    ("attributes", "spans"),
    [
        ('colspan=" 2 "', (1, 2)),
        ("colspan=2.9", (1, 2)),
        ("colspan=+02", (1, 2)),
        ("colspan=0", (1, 1)),
        ("colspan=-2 rowspan=two", (1, 1)),
        ("colspan", (1, 1)),
        ("rowspan=0", (3, 1)),
        (f"rowspan={'9' * 5000} colspan=5000", (65_534, 1000)),
    ],
    ids=range(8),
)
def test_spans_are_read_as_the_html_standard_says(attributes, spans):
    assert from_html(f"<table><tr><td {attributes}><tr><tr></table>").cells[0][1:] == spans


def test_sections_are_shown_in_a_browsers_order_and_end_row_spans():
    table = from_html("<table><tfoot><tr><td>f<tbody><tr><td>b<thead><tr><td rowspan=3>h</table>")
    assert [cell.text for cell in table.cells] == ["h", "b", "f"]
    assert cell_positions(table) == [(0, 0), (1, 0), (2, 0)]


def test_a_nested_table_is_content_and_scripts_are_not():
    [outer] = from_html("<table><tr><td>a<script>x</script><table><tr><td>b<td>c</table></table>").cells
    assert outer.text == "abc"


def test_deep_nesting_is_refused():
    with pytest.raises(UserError, match="nested"):
        from_html("<table><tr><td>" + "<span>" * 2000)


def test_otsl_pads_ragged_rows_and_refuses_overlaps_and_huge_grids():
    assert to_otsl(from_html("<table><tr><td>a<td>b<tr><td>c</table>"))[1] == ["a", "b", "c", ""]
    with pytest.raises(UserError, match="overlap"):
        to_otsl(from_html("<table><tr><td><td rowspan=2><tr><td colspan=2></table>"))
    with pytest.raises(UserError, match="limit"):
        to_otsl(from_html("<table><tr>" + "<td colspan=1000>" * 1001))


@pytest.mark.parametrize(
    "tokens", ["U NL", "C X NL", "C C NL C X NL", "<thead> C NL </thead> U NL", "C Q NL"]
)
def test_invalid_otsl(tokens):
    with pytest.raises(UserError):
        from_otsl(tokens)


def test_a_runaway_of_tags_is_refused_before_parsing():
    with pytest.raises(UserError, match="unclosed"):
        from_html("<table><tr><td>" + "<div>" * 90_000)


PIECES = ["a", " ", "\n", "\xa0", "e\u0301", "&amp;", "&lt;", ">", "<b>", "</b>", "<br>", "<!--</td><td>-->"]
PIECES += ["<td>", "<td>", "</td>", "<th>", "<tr>", "<td colspan=2>", "<script></td><td></script>"]


@settings(max_examples=1000)
@given(st.lists(st.sampled_from(PIECES), max_size=10))
def test_the_readers_shortcuts_agree_with_its_plain_walk(pieces):
    html = "<table><tr><td>" + "".join(pieces)
    with patch.object(markup, "is_tidy", lambda text: False):
        plain = from_html(html)
    assert from_html(html) == plain
