"Reading annotated tables as they really come, and recognising them."

import json
import tarfile
import tracemalloc
from collections import Counter
from itertools import islice
from pathlib import Path
from random import Random
from xml.etree import ElementTree

import numpy as np
import pytest
from conftest import run, write_pubtables

from layoutrepro.core.errors import UserError
from layoutrepro.tables.data.sample import Box, Sample, make_sample
from layoutrepro.tables.grid import cell_positions
from layoutrepro.tables.markup import from_html, to_html
from layoutrepro.tables.pointer.dataset import real_corpora
from layoutrepro.tables.pubtables import content_of, members, read_pubtables
from layoutrepro.tables.pubtabnet import read_json_lines
from layoutrepro.tables.recognition import recognise, recognise_file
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
