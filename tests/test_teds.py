from copy import deepcopy
from random import Random

import numpy as np
import pytest
from apted import APTED, Config
from conftest import cases
from lxml import html as lxml_html
from rapidfuzz.distance import Levenshtein

from layoutrepro.core.errors import UserError
from layoutrepro.experiments.tables.scorers import real_predictions
from layoutrepro.tables.position import pointer_accuracy, position_accuracy
from layoutrepro.tables.teds import teds, tree_distance


def document(rows):
    return f"<html><body><table><tbody>{rows}</tbody></table></body></html>"


@pytest.mark.parametrize("case", cases("html_as_written"), ids=lambda case: case["name"])
def test_html_as_written(case):
    assert teds(case["pred"], case["truth"]) == pytest.approx(case["teds"], abs=1e-9)
    assert position_accuracy(case["pred"], case["truth"]) == case["pa"]


def as_the_reference_reads_it(html):
    "The tree of PubTabNet's scorer, from its description, and the number of elements below `table`."

    def tokens(element):
        inner = [token for child in element for token in [*tokens(child), *(child.tail or "")]]
        return [
            f"<{element.tag}>",
            *(element.text or ""),
            *inner,
            *[f"</{element.tag}>"] * (element.tag != "unk"),
        ]

    def node(element):
        if element.tag == "td":
            return Node(
                [int(element.get(span, 1)) for span in ("rowspan", "colspan")], tokens=tokens(element)[1:-1]
            )
        return Node(element.tag, map(node, element))

    table = lxml_html.fromstring(html).find("body/table")
    return node(table), len(table.findall(".//*"))


def test_real_predictions_agree_with_apted_under_the_references_convention(real_data):
    def rename(x, y):
        return 1 if x.label != y.label else Levenshtein.normalized_distance(x.tokens, y.tokens)

    pred, true = real_predictions(real_data)
    for name in true:
        trees, sizes = zip(*map(as_the_reference_reads_it, (pred[name], true[name])))
        expected = 1 - APTED(*trees, Costs(rename)).compute_edit_distance() / max(sizes)
        assert teds(pred[name], true[name], reference=True) == pytest.approx(expected, abs=1e-9)


class Node:
    def __init__(self, label, children=(), tokens=()):
        self.label, self.children, self.tokens = label, list(children), list(tokens)

    def walk(self, depth=0):
        yield depth, self
        for child in self.children:
            yield from child.walk(depth + 1)


class Costs(Config):
    def __init__(self, rename):
        self.rename = rename


def random_tree(rng, size):
    nodes = [Node(rng.random())]
    for _ in range(size - 1):
        nodes.append(Node(rng.random()))
        rng.choice(nodes[-rng.choice([2, 5, size + 1]) : -1]).children.append(nodes[-1])
    return nodes[0]


@pytest.mark.parametrize("seed", range(60))
def test_edit_distance_agrees_with_apted_on_trees_of_any_shape(seed):
    rng = Random(seed)
    a, b = (random_tree(rng, rng.randint(1, 25)) for _ in "ab")
    depths = [np.array([depth for depth, _ in tree.walk()]) for tree in (a, b)]
    rename = np.array([[abs(x.label - y.label) for _, y in b.walk()] for _, x in a.walk()])
    expected = APTED(a, b, Costs(lambda x, y: abs(x.label - y.label))).compute_edit_distance()
    assert tree_distance(*depths, rename) == pytest.approx(expected, abs=1e-9)


def random_table(rng):
    def cell():
        tokens = rng.choices("ab1", k=rng.randint(0, 4))
        tokens = ["<b>", *tokens, "</b>"] if rng.random() < 0.2 else tokens
        return Node(rng.choice(["td", "td", "td", 'td colspan="2"', 'td rowspan="2"']), tokens=tokens)

    def section(tag):
        return Node(
            tag, [Node("tr", [cell() for _ in range(rng.randint(0, 4))]) for _ in range(rng.randint(1, 4))]
        )

    return Node(
        "table", map(section, rng.choice([["tbody"], ["thead", "tbody"], ["thead", "tbody", "tfoot"]]))
    )


def written(node):
    return f"<{node.label}>{''.join([*node.tokens, *map(written, node.children)])}</{node.label.split()[0]}>"


def with_a_few_slips(table, rng):
    changed = deepcopy(table)
    parents = [node for depth, node in changed.walk() if depth and node.children]
    for parent in rng.sample(parents, min(len(parents), rng.randint(1, 3))):
        child = parent.children.pop(rng.randrange(len(parent.children)))
        for _ in range(rng.randint(0, 2)):
            parent.children.insert(rng.randint(0, len(parent.children)), deepcopy(child))
    return changed


@pytest.mark.parametrize("structure_only", [False, True])
@pytest.mark.parametrize("seed", range(90))
def test_teds_agrees_with_apted_on_random_and_nearly_equal_tables(seed, structure_only):
    def rename(x, y):
        if x.label != y.label:
            return 1
        return 0 if structure_only else Levenshtein.normalized_distance(x.tokens, y.tokens)

    rng = Random(seed)
    table = random_table(rng)
    trees = table, with_a_few_slips(table, rng) if seed % 3 else random_table(rng)
    distance = APTED(*trees, Costs(rename)).compute_edit_distance()
    pred, true = (f"<html><body>{written(tree)}</body></html>" for tree in trees)
    pred_nodes, true_nodes = (len(list(tree.walk())) - 1 for tree in trees)
    pred_bold, true_bold = pred.count("<b>"), true.count("<b>")
    for reference, counted in ((True, pred_bold), (False, min(pred_bold, true_bold))):
        expected = 1 - distance / max(pred_nodes + counted, true_nodes + true_bold)
        score = teds(pred, true, structure_only=structure_only, reference=reference)
        assert score == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("reference", [False, True])
@pytest.mark.parametrize(
    ("pred", "true", "expected"),
    [
        ("a<br>b", "ab", 1 - (2 / 4) / 3),  # <br> opens and closes
        ("a<unk>", "ab", 1 - (1 / 2) / 3),  # <unk> only opens
        ("a<!-- note -->b", "ab", 1),
        ("&lt;b&gt;", "<b></b>", 1 - 1 / 4),  # text that looks like a tag is not one
        ("𝛼b", "𝛽b", 1 - (1 / 2) / 3),
    ],
)
def test_tokens(pred, true, expected, reference):
    if reference and "<" in pred.replace("<!--", ""):
        expected = 1 - (1 - expected) * 3 / 4  # the prediction's inline element swells the divisor
    pair = (document(f"<tr><td>{content}</td></tr>") for content in (pred, true))
    assert teds(*pair, reference=reference) == pytest.approx(expected)


def test_reference_wraps_a_bare_table_and_gives_zero_where_there_is_none():
    table = document("<tr><td>a</td></tr>")
    assert [teds(other, table, reference=True) for other in ("", " ", "<!-- -->", None)] == [0] * 4
    for other in (
        "<table><tbody><tr><td>a</td></tr></tbody></table>",
        table.replace("<table>", "<div><table>"),
    ):
        assert teds(other, table, reference=True) == teds(table, other, reference=True) == 1


def test_no_table_is_silently_ignored():
    small, large = document("<tr><td>a</td></tr>"), document("<tr><td>b</td><td>c</td><td>d</td></tr>")
    assert (teds(small, large + small), position_accuracy(small, large + small)) == (0.5, 0.25)
    for score in (teds, position_accuracy):
        with pytest.warns(UserWarning, match="has 2 tables and the truth 1"):
            assert score(large + small, small) == 1


def test_a_truth_with_no_table_is_an_error():
    for score in (teds, position_accuracy):
        with pytest.raises(UserError, match="no <table>"):
            score(document("<tr><td>a</td></tr>"), "<p>a</p>")


def test_empty_tables():
    empty = "<html><body><table></table></body></html>"
    assert teds(empty, empty) == teds(empty, empty, reference=True) == position_accuracy(empty, empty) == 1


def test_a_large_pair_is_exact():
    rows = [f"<tr>{''.join(f'<td>{r}.{c}</td>' for c in range(10))}</tr>" for r in range(200)]
    assert teds(document("".join(rows[1:])), document("".join(rows))) == pytest.approx(
        1 - 11 / 2201, abs=1e-12
    )


@pytest.mark.parametrize("reference", [False, True])
@pytest.mark.parametrize(
    "rows",
    [
        "<tr>" + "<td>1</td>" * 6001,
        "<tr></tr>" * 6001,
        "<tr><td>" + "x" * 500_001,
        "<tr><td>" + "<br>" * 100_001,
    ],
    ids=["cells", "rows", "text", "tags"],
)
def test_limits(rows, reference):
    with pytest.raises(UserError, match="limit"):
        teds(document(rows), document("<tr><td>1</td></tr>"), reference=reference)


def test_huge_spans_are_harmless():
    huge = document('<tr><td rowspan="99999999" colspan="99999999">a</td></tr>' * 3000)
    assert position_accuracy(huge, document("<tr><td>a</td></tr><tr><td>a</td></tr>")) == 0.5


def test_pointer_accuracy_counts_empty_cells_and_cells_with_several_boxes():
    assert pointer_accuracy([0, 0, 1], [0, 0, 1], cells=3) == 1
    assert pointer_accuracy([0, 2, 1, 0], [0, 0, 1, -100], cells=4) == 0.5
    assert pointer_accuracy([[1, 2], [0, 5]], [[1, 0], [0, -100]]) == pytest.approx(2 / 3)


def test_composed_and_decomposed_letters_are_the_same_text():
    pred, true = (document(f"<tr><td>{e}</td><td><i>{e}</i></td></tr>") for e in ("e\u0301", "\u00e9"))
    assert teds(pred, true) == position_accuracy(pred, true) == 1 > teds(pred, true, reference=True)


def test_xhtml_has_a_reference_score():
    table = document("<tr><td>a</td></tr>")
    assert teds(f'<?xml version="1.0" encoding="UTF-8"?>\n{table}', table, reference=True) == 1


def test_position_accuracy_is_a_share_of_the_true_cells():
    short, long = (
        document("<tr><td>a</td></tr>"),
        document("<tr><td>a</td><td>b</td></tr><tr><td>c</td><td></td></tr>"),
    )
    assert (position_accuracy(long, short), position_accuracy(short, long)) == (1, 0.25)
