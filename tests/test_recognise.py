"Reading annotated tables as they really come, and recognising them."

import csv
import json
import tarfile
import tracemalloc
from collections import Counter
from itertools import islice
from pathlib import Path
from random import Random
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
from conftest import cases, run, write_pubtables
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure
from matplotlib.font_manager import findfont, get_font
from pypdfium2 import PdfDocument

from layoutrepro.core.errors import UserError
from layoutrepro.experiments.tables.scorers import icdar_samples
from layoutrepro.tables.data.ocr import read_ocr_table
from layoutrepro.tables.data.pdf import read_pdf_table
from layoutrepro.tables.data.sample import Box, Sample, make_sample, with_bounds
from layoutrepro.tables.grid import cell_positions
from layoutrepro.tables.markup import from_html, to_html
from layoutrepro.tables.pointer.dataset import real_corpora
from layoutrepro.tables.pubtables import content_of, members, read_pubtables
from layoutrepro.tables.pubtabnet import read_json_lines
from layoutrepro.tables.recognition import recognise, recognise_file
from layoutrepro.tables.scoring import score_tables
from layoutrepro.tables.teds import teds
from layoutrepro.tables.typesetting import generated_table

TAGS = ["<tbody>", "<tr>", *["<td>", "</td>"] * 2, "</tr>", "</tbody>"]
FIRST = {"tokens": ["a"], "bbox": [0, 0, 10, 10]}


def record(*cells, name="a.png", tags=TAGS):
    return json.dumps({"filename": name, "html": {"structure": {"tokens": tags}, "cells": cells}})


def read(tmp_path, *lines):
    (file := tmp_path / "tables.jsonl").write_text("\n".join(lines), encoding="utf-8")
    return list(read_json_lines(file))


@pytest.mark.parametrize(
    ("cell", "bounds"),
    [
        ({"tokens": []}, []),
        ({"tokens": [" "], "bbox": [20, 0, 30, 10]}, []),
        ({"tokens": ["<b>", " ", "</b>"]}, []),
        ({"tokens": ["b"], "bbox": [20, 0, 30, 10, 2]}, [[20, 0, 30, 10]]),
        ({"tokens": ["b"], "bbox": [[20, 0], [30, 1], [30, 10], [20, 9]]}, [[20, 0, 30, 10]]),
    ],
)
def test_cells_as_the_data_sets_write_them(tmp_path, cell, bounds):
    [table] = read(tmp_path, record(FIRST, cell))
    assert table.bounds.tolist() == [[0, 0, 10, 10], *bounds] and len(table.table.cells) == 2


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (record(FIRST), "2 td tags, but 1 cells"),
        (record(FIRST, FIRST)[:-9], "not one whole JSON object"),
        (record(FIRST, {"tokens": ["b"], "bbox": [1, 2]}), "cell 2: its `bbox`"),
        ("[]", "`filename`"),
    ],
)
def test_a_bad_line_is_named_and_the_next_is_read(tmp_path, line, cause):
    bad, good = read(tmp_path, "", line, record(FIRST, FIRST))
    assert bad.where.endswith("tables.jsonl, line 2") and cause in bad.cause and isinstance(good, Sample)


def test_reading_takes_the_memory_of_one_line(tmp_path):
    (file := tmp_path / "long.jsonl").write_text(f"{record(FIRST, FIRST)}{' ' * 50_000}\n" * 400)
    next(read_json_lines(file))
    tracemalloc.start()
    assert sum(1 for _ in read_json_lines(file)) == 400
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < file.stat().st_size / 5


def test_pubtables_as_a_folder_and_as_an_archive(tmp_path):
    write_pubtables(tmp_path / "pubtables")
    with tarfile.open(tmp_path / "all.tar.gz", "w:gz") as archive:
        archive.add(tmp_path / "pubtables", ".")
    for source in ("pubtables", "all.tar.gz"):
        tables = sorted(read_pubtables([tmp_path / source]), key=lambda table: table.name)
        assert [table.split for table in tables] == ["train", "train", "val", "val"]
        expected = "<table><thead><tr><td colspan=2>0 0 0 1<tbody><tr><td>1 0<td>1 1"
        assert tables[0].table == from_html(expected)


def test_each_real_word_is_in_the_cell_whose_rows_and_columns_hold_it(real_data):
    sources = real_corpora(real_data)["pubtables"].sources
    annotations = {Path(name).stem: xml for source in sources for name, xml in members(source, ".xml")}
    samples = [sample for sample in islice(read_pubtables(sources), 300) if isinstance(sample, Sample)]
    assert len(samples) > 250
    for sample in samples:
        objects = ElementTree.fromstring(content_of(annotations[Path(sample.name).stem])).findall("object")
        rows, columns = (
            sorted(
                [float(o.findtext(f"bndbox/{axis}{end}")) for end in ("min", "max")]
                for o in objects
                if o.findtext("name") == name
            )
            for name, axis in (("table row", "y"), ("table column", "x"))
        )
        positions, cells = cell_positions(sample.table), sample.table.cells
        for (left, top, right, bottom), number in zip(sample.bounds, sample.cell_of):
            (row, column), cell = positions[number], cells[number]
            assert rows[row][0] <= (top + bottom) / 2 <= rows[row + cell.rowspan - 1][1]
            assert columns[column][0] <= (left + right) / 2 <= columns[column + cell.colspan - 1][1]


def test_an_archives_images_are_not_held_in_memory(tmp_path, empty_cache):
    write_pubtables(folder := tmp_path / "pubtables")
    for n in range(40):
        (folder / "images" / f"PMC{n}_table_0.jpg").write_bytes(bytes([n]) * 500_000)
    with tarfile.open(tmp_path / "all.tar", "w") as archive:
        archive.add(folder, ".")
    tracemalloc.start()
    firsts = {
        table.name: (table.image[0], len(table.image))
        for table in read_pubtables([tmp_path / "all.tar"], images=True)
    }
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert firsts == {f"PMC{n}_table_0.jpg": (n, 500_000) for n in range(4)} and peak < 5_000_000


def test_the_real_samples_are_read(real_data):
    for pattern, count in {"pubtabnet/*.jsonl": 20, "synthtabnet/*.jsonl": 1}.items():
        [file] = (real_data / "tables").glob(pattern)
        assert [type(table) for table in read_json_lines(file)] == [Sample] * count


@pytest.mark.parametrize("seed", range(8))
def test_any_boxes_give_a_table_with_all_their_text(seed):
    rng = Random(seed)
    corners = [(rng.randrange(200), rng.randrange(90)) for _ in range(1 + 5 * seed)]
    boxes = [
        Box((x, y, x + rng.randrange(60), y + rng.randrange(25)), f"<{n}&")
        for n, (x, y) in enumerate(corners)
    ]
    [(_, html)] = recognise([make_sample("a", boxes, from_html("<table>"))])
    assert Counter(" ".join(cell.text for cell in from_html(html).cells).split()) == Counter(
        b.content for b in boxes
    )


def test_the_command_needs_only_boxes_in_any_order(tmp_path):
    tables, lines = [generated_table(n, "val") for n in range(12)], ["not JSON"]
    for table in tables:
        cells = [{"tokens": list(c), "bbox": box} for c, box in zip(table.contents, table.bounds.tolist())]
        Random(0).shuffle(cells)
        lines.append(json.dumps({"filename": table.name, "html": {"cells": cells}}))
    (tmp_path / "in.jsonl").write_text("\n".join(lines))
    done = run("layoutrepro", "recognise", "in.jsonl", cwd=tmp_path)
    found = json.loads((tmp_path / "pred.json").read_text())
    assert done.returncode == 1 and "in.jsonl, line 1" in done.stderr and found == dict(recognise(tables))
    assert np.mean([teds(found[table.name], to_html(table.table)) for table in tables]) > 0.95


def test_recognise_overwrites_only_its_own_output(tmp_path):
    (lines := tmp_path / "in.jsonl").write_text(record(FIRST))
    (truth := tmp_path / "truth.json").write_text('{"a.png": "<table>"}')
    with pytest.raises(UserError, match="not as this command writes it"):
        recognise_file(lines, truth)
    assert [recognise_file(lines, tmp_path / "pred.json") for _ in range(2)] == [(1, 0)] * 2


def texts_of(html):
    return [[cell.text for cell in row] for row in from_html(html).rows]


def line_of(boxes, **more):
    return json.dumps(
        {"filename": "a.png", "html": {"cells": [{"tokens": list(text), "bbox": box} for text, box in boxes]}}
        | more
    )


@pytest.mark.parametrize("case", cases("boxes"), ids=lambda case: case["name"])
def test_boxes_as_people_have_them(tmp_path, case):
    (tmp_path / "in.jsonl").write_text(line_of(case["boxes"]))
    done = run("layoutrepro", "recognise", "in.jsonl", "--out", "pred.json", *case["options"], cwd=tmp_path)
    if case["rows"]:
        assert texts_of(json.loads((tmp_path / "pred.json").read_text())["a.png"]) == case["rows"]
    else:
        assert (
            done.returncode == 2
            and "width and height" in done.stderr
            and not (tmp_path / "pred.json").exists()
        )


def test_fintabnet_has_y_pointing_up_and_several_tables_to_a_file(tmp_path):
    [case] = (case for case in cases("boxes") if case["options"])
    lines = [
        line_of(case["boxes"], filename="a/page_1.pdf", table_id=number, bbox=[0, 0, 9, 9])
        for number in (7, 8)
    ]
    (file := tmp_path / "in.jsonl").write_text("\n".join(lines))
    found = dict(recognise(read_json_lines(str(file), boxes_only=True)))
    assert (
        list(found) == ["a/page_1.pdf#7", "a/page_1.pdf#8"]
        and texts_of(found["a/page_1.pdf#7"]) == case["rows"]
    )


@pytest.mark.parametrize("degrees", [-2, 1, 3])
def test_a_skewed_table_scores_as_a_level_one(degrees):
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    level, skewed = [generated_table(n, "val", "word") for n in range(20)], []
    for table in level:
        corners = table.bounds[:, [[0, 1], [2, 1], [2, 3], [0, 3]]] @ [[cos, sin], [-sin, cos]]
        skewed.append(with_bounds(table, np.hstack([corners.min(axis=1), corners.max(axis=1)])))
    one, other = (
        np.mean([teds(html, to_html(t.table)) for (_, html), t in zip(recognise(tables), level)])
        for tables in (level, skewed)
    )
    assert other > one - 0.03 > 0.85


ROWS = [
    ["Press", "Notes", "Pages"],
    ["Venice", "Set in two columns. Bound later", "=1+1"],
    ["Lyon", "Large <type>", "-64"],
]
WORDS = [
    ("Press", 0, 0),
    ("Notes", 80, 0),
    ("Pages", 220, 0),
    ("Venice", 0, 14),
    ("Set in two columns.", 80, 14),
    ("=1+1", 220, 14),
]
WORDS += [("Bound later", 80, 26), ("Lyon", 0, 40), ("Large <type>", 80, 40), ("-64", 220, 40)]


@pytest.fixture
def pdf(tmp_path):
    "An empty page, then a page with a caption and a ruled table whose top left is at (50, 100)."
    with matplotlib.rc_context({"pdf.fonttype": 42}), PdfPages(file := tmp_path / "report.pdf") as pages:
        pages.savefig(Figure())
        ax = Figure((400 / 72, 300 / 72)).add_axes(
            (0, 0, 1, 1), xlim=(-50, 350), ylim=(200, -100), frameon=False, xticks=[], yticks=[]
        )
        for text, x, y in [*WORDS, ("Table 1: a caption", 0, -40)]:
            ax.text(x, y + 9, text, size=10, family="DejaVu Sans")
        ax.hlines([-2, 12.5, 38.5, 53], -5, 260, "black", linewidth=0.5)
        ax.vlines([-5, 72, 212, 260], -2, 53, "black", linewidth=0.5)
        pages.savefig(ax.figure)
    return file


def test_a_pdf_to_json_html_and_csv(pdf, tmp_path):
    for name in ("t.json", "t.HTML", "t.csv") * 2:
        assert recognise_file(pdf, tmp_path / name, page=2, area="40,90,320,160") == (1, 0)
    assert (
        texts_of(json.loads((tmp_path / "t.json").read_text())["report.pdf"])
        == ROWS
        == texts_of((tmp_path / "t.HTML").read_text("utf-8"))
    )
    written = list(csv.reader((tmp_path / "t.csv").read_text("utf-8-sig").splitlines()))
    assert written == [[text.replace("=", "'=") for text in row] for row in ROWS]
    (tmp_path / "t.csv").write_text("my,own\n")
    with pytest.raises(UserError, match="not as this command writes it"):
        recognise_file(pdf, tmp_path / "t.csv", page=2)


@pytest.mark.parametrize(
    ("rotation", "area"),
    [
        (0, (30, 70, 310, 140)),
        (90, (130, 30, 200, 310)),
        (180, (70, 130, 350, 200)),
        (270, (70, 70, 140, 350)),
    ],
)
def test_an_area_is_on_the_page_as_it_is_shown(pdf, tmp_path, rotation, area):
    with PdfDocument(pdf) as opened:
        opened[1].set_cropbox(10, 10, 390, 280)
        opened[1].set_rotation(rotation)
        opened.save(turned := tmp_path / "turned.pdf")
    sample = read_pdf_table(turned, 2, area)
    assert texts_of(dict(recognise([sample]))["turned.pdf"]) == ROWS
    level = sample.rules[np.ptp(sample.rules[:, ::2], axis=1) > 100, 1]
    assert np.allclose(np.unique(level.round()) - level.min(), [0, 14.5, 40.5, 55], atol=1.5)


@pytest.mark.parametrize("rotation", [0, 90, 180, 270])
def test_an_area_of_a_full_page_has_just_the_words_whose_centres_it_holds(tmp_path, rotation):
    figure, rng = Figure((600 / 72, 800 / 72)), np.random.default_rng(rotation)
    for row, column in np.ndindex(16, 5):
        figure.text(0.15 + column / 6, 0.15 + row / 20, f"w{row}x{column}")
    with matplotlib.rc_context({"pdf.fonttype": 42}):
        figure.savefig(whole := tmp_path / "whole.pdf")
    with PdfDocument(whole) as opened:
        opened[0].set_cropbox(70, 100, 590, 790)
        opened[0].set_rotation(rotation)
        opened.save(file := tmp_path / "turned.pdf")
    upright = read_pdf_table(file)
    centres = (upright.bounds[:, :2] + upright.bounds[:, 2:]) / 2 @ [1, 1j] - (260 + 345j)
    shown = centres * 1j ** (rotation // 90) + (345 + 260j if rotation % 180 else 260 + 345j)
    for x, y in rng.uniform(0, 350, (8, 2)):
        inside = (x < shown.real) & (shown.real < x + 160) & (y < shown.imag) & (shown.imag < y + 160)
        found = read_pdf_table(file, area=(x, y, x + 160, y + 160))
        assert sorted(found.contents) == sorted(np.array(upright.contents)[inside])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"page": 1}, "OCR"),
        ({}, "has 2 pages"),
        ({"page": 3}, "no page 3"),
        ({"page": 2, "area": "0,0,9,9"}, "no text in that area"),
        ({"area": "9,9,1,1"}, "An area is"),
    ],
)
def test_a_pdf_that_gives_no_table_says_why(pdf, tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        recognise_file(pdf, tmp_path / "t.json", **options)


def test_the_recogniser_on_real_pdfs(real_data):
    samples = list(icdar_samples(real_data / "tables" / "icdar2013"))
    scored = score_tables(
        {str(n): html for n, (_, html) in enumerate(recognise(samples))},
        {str(n): to_html(s.table) for n, s in enumerate(samples)},
        "plain",
    )
    assert np.mean([row.teds for row in scored.rows]) > 0.98


GRID = [
    ["Country", "Net sales", "Total area"],
    ["France", "67", "551"],
    ["Spain", "47", "505"],
    ["Italy", "59", "302"],
    ["Malta", "1", "3"],
]


def printed(tmp_path, texts):
    "The table that is read from a PDF of these (text, x, y, style), with y pointing down."
    ax = Figure((500 / 72, 300 / 72)).add_axes(
        (0, 0, 1, 1), xlim=(-50, 450), ylim=(200, -100), frameon=False, xticks=[], yticks=[]
    )
    for text, x, y, style in texts:
        ax.text(x, y, text, **{"size": 10, "family": "DejaVu Sans", "rotation_mode": "anchor"} | style)
    with matplotlib.rc_context({"pdf.fonttype": 42}):
        ax.figure.savefig(file := tmp_path / "table.pdf")
    return texts_of(recognise([read_pdf_table(file)])[0][1])


LEVEL = [(text, 160 * k, 16 * r, {}) for r, row in enumerate(GRID) for k, text in enumerate(row)]
AS_PRINTED = {
    "skewed": [(text, x, y - 0.052 * x, {"rotation": 3}) for text, x, y, _ in LEVEL],
    "a watermark": [("DRAFT", 100, 80, {"size": 50, "rotation": 30, "color": "0.98"}), *LEVEL],
    "printed twice": [*LEVEL, *((text, x + 0.3, y, {}) for text, x, y, _ in LEVEL[:3])],
    "turned headings": [*((text, x + 9, y, {"rotation": 90}) for text, x, y, _ in LEVEL[:3]), *LEVEL[3:]],
}


@pytest.mark.parametrize("how", AS_PRINTED)
def test_a_pdf_as_it_may_be_printed(tmp_path, how):
    assert printed(tmp_path, AS_PRINTED[how]) == GRID


def test_hebrew_is_read_by_where_its_letters_lie(tmp_path):
    from_the_left, font = "(םילקש) 15 ריחמ", get_font(findfont("DejaVu Sans"))
    font.set_size(10, 72)
    widths = [font.load_char(ord(letter)).linearHoriAdvance / 2**16 for letter in from_the_left]
    letters = [(letter, x, 0, {}) for letter, x in zip(from_the_left, np.cumsum([0, *widths]))]
    assert printed(tmp_path, [*letters, *LEVEL[1:]])[0][0] == "מחיר 15 (שקלים)"


@pytest.mark.parametrize(
    "inside",
    [
        "<span class=ocrx_cinfo title='x_bboxes 0 0 5 9'>4</span> <span class=ocrx_cinfo title='x_bboxes "
        "5 0 9 9'>2</span>",
        "42 <span class=ocrx_cinfo><span class=ocrx_cinfo title='x_confs 0'>A</span></span>",
    ],
)
def test_hocr_with_detail_about_each_character(tmp_path, inside):
    (file := tmp_path / "a.hocr").write_text(
        f"<div class=ocr_page><span class=ocrx_word title='bbox 0 0 9 9'>{inside}</span>"
    )
    assert read_ocr_table(file).contents == ["42"]
