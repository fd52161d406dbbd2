"The pointer network: its grammar, its cache, and training that stops or is shared."

import os
from copy import deepcopy
from dataclasses import replace
from itertools import product
from random import Random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from layoutrepro.core.device import Hardware
from layoutrepro.core.errors import UserError
from layoutrepro.core.training import Schedule
from layoutrepro.tables.data.synthetic import random_design
from layoutrepro.tables.otsl import from_otsl
from layoutrepro.tables.pointer.decoding import decode, filled
from layoutrepro.tables.pointer.features import clustered, cores_of
from layoutrepro.tables.pointer.grammar import BODY, END, TAGS, Cursor, table_of, true_tags
from layoutrepro.tables.pointer.inputs import Example, batch_examples, make_inputs, make_targets
from layoutrepro.tables.pointer.model import PointerConfig, PointerNetwork, SwinConfig
from layoutrepro.tables.pointer.train import (
    PAPER_SCHEDULE,
    PointerLoss,
    Training,
    planned_batches,
    span_contrastive,
    train_pointer,
)
from layoutrepro.tables.typesetting import generated_table

TINY = PointerConfig(16, 2, 2, SwinConfig(32, 4, 8, (1, 1), (1, 2), 4), "tags and boxes")


@pytest.fixture(scope="module")
def samples():
    small = [n for n in range(20) if len(generated_table(n).bounds) < 40][:7]
    return [generated_table(n, level="line", image=True) for n in small]


@pytest.fixture(scope="module")
def examples(samples):
    return [Example(make_inputs(s, clustered(cores_of(s.bounds))), make_targets(s)) for s in samples]


@pytest.fixture
def network():
    torch.manual_seed(0)
    return PointerNetwork(TINY)


def weights(network):
    return torch.nn.utils.parameters_to_vector(network.parameters()).detach()


def test_the_cursor_allows_exactly_the_valid_grids():
    def is_allowed(tokens):
        cursor = Cursor(shape=(2, 3))
        for tag in (BODY, *map(TAGS.index, tokens), END):
            if tag not in cursor.allowed():
                return False
            cursor.write(tag)
        return True

    def is_valid(tokens):
        try:
            return bool(from_otsl(tokens))
        except UserError:
            return False

    grids = [[*slots[:3], "NL", *slots[3:], "NL"] for slots in product("CLUX", repeat=6)]
    assert list(map(is_allowed, grids)) == list(map(is_valid, grids))
    assert sum(map(is_allowed, grids)) == 34  # the ways to tile 2 × 3 with rectangles


@given(st.integers(0, 10**6))
def test_a_true_table_can_be_written(seed):
    table, cursor = random_design(Random(seed)), Cursor()
    for tag in true_tags(table)[0]:
        assert tag in cursor.allowed()
        cursor.write(tag)
    assert [cell[1:] for cell in table_of(cursor.tags).cells] == [cell[1:] for cell in table.cells]


def test_the_true_pointers_rebuild_the_table(samples, examples):
    for sample, (_, right) in zip(samples, examples):
        assert filled(table_of(right.tags), sample, right.cell_of) == sample.table


def test_cached_decoding_matches_a_whole_pass(network, samples, examples):
    for parameter in network.parameters():
        torch.nn.init.normal_(parameter, std=0.3)  # the image path starts switched off
    inputs = [example.inputs for example in examples]
    for sample, its_inputs, found in zip(samples, inputs, decode(network, inputs)):
        its_own = make_targets(sample._replace(table=found.structure, cell_of=found.scores.argmax(axis=1)))
        outputs = network(*batch_examples([Example(its_inputs, its_own)], TINY.side))
        scores = outputs.pointer + torch.nn.functional.logsigmoid(-10 * outputs.emptiness)[:, None]
        assert np.allclose(scores[0].detach(), found.scores, atol=1e-3)


def test_the_contrastive_loss_matches_its_formula():
    torch.manual_seed(0)
    spans, z = [(0, 1), (0, 3), (1, 3), (2, 3), (4, 5)], torch.nn.functional.normalize(torch.randn(5, 4))
    expected = []
    for i, (a, b) in enumerate(spans[:4]):
        others = [p for p in range(5) if p != i]
        c = [len({*range(a, b)} & {*range(*spans[p])}) ** 2 / (b - a) / len(range(*spans[p])) for p in others]
        expected.append(-(torch.tensor(c) @ (z[others] @ z[i] / 0.1).log_softmax(0)) / sum(c))
    found = span_contrastive(z[None], torch.tensor([spans]), torch.ones(1, 5).bool())
    assert found == pytest.approx(np.mean(expected), rel=1e-5)


SCHEDULE = Schedule(4, 3, 1e-2)


@pytest.fixture
def training(examples):
    return Training(
        examples, planned_batches(range(7), SCHEDULE, seed=0), SCHEDULE, PointerLoss("gap"), Hardware()
    )


def test_a_resumed_run_ends_where_an_unbroken_one_does(network, training, tmp_path):
    history = train_pointer(unbroken := deepcopy(network), training)
    training = replace(training, checkpoint=tmp_path / "checkpoint")
    with pytest.raises(IndexError):
        train_pointer(network, replace(training, batches=[*training.batches[:2], [99]]), save_every=0)
    resumed = PointerNetwork(TINY)
    assert train_pointer(resumed, training) == history and torch.equal(weights(resumed), weights(unbroken))


def test_a_damaged_checkpoint_starts_the_run_again(network, training, tmp_path):
    (checkpoint := tmp_path / "checkpoint").write_bytes(b"PK")
    assert train_pointer(deepcopy(network), replace(training, checkpoint=checkpoint)) == train_pointer(
        network, training
    )


def test_micro_batches_train_as_a_whole_batch_does(network, training, monkeypatch):
    start, history = weights(network), train_pointer(whole := deepcopy(network), training)
    monkeypatch.setattr(PointerConfig, "micro_batch", 2)
    assert np.allclose(train_pointer(network, training), history, atol=1e-3)
    assert (weights(network) - weights(whole)).norm() < 0.02 * (weights(whole) - start).norm()


def test_bf16_training_stays_finite(network, training):
    assert np.isfinite(train_pointer(network, replace(training, hardware=Hardware(precision="bf16")))).all()


def test_the_papers_schedule_is_adam_with_a_short_warm_up_and_a_cosine():
    parameter = torch.nn.Parameter(torch.zeros(1))
    adam = torch.optim.Adam([parameter], 8e-5)
    assert (PAPER_SCHEDULE.betas, PAPER_SCHEDULE.weight_decay) == (
        adam.defaults["betas"],
        adam.defaults["weight_decay"],
    )
    factors = [PAPER_SCHEDULE.factor(step) for step in (1500, 3000, 3000 + 147_000 // 3, 149_999)]
    assert factors == pytest.approx([0.5, 1, 0.75, 0], abs=1e-3) and SwinConfig().window == 8


@pytest.mark.skipif(not os.environ.get("LAYOUTREPRO_SLOW"), reason="it needs 6 GB; set LAYOUTREPRO_SLOW=1")
def test_the_papers_network_learns(training):
    network = PointerNetwork(PointerConfig())
    first = network.encoder.swin.patch_embed.proj.weight
    before = first.detach().clone()  # the image path starts switched off, so its gradient comes a step later
    two_steps = replace(training, batches=[[0], [0]], schedule=replace(PAPER_SCHEDULE, steps=2, batch=1))
    assert np.isfinite(train_pointer(network, two_steps)).all() and (first - before).abs().max() > 1e-6
