import math
from functools import partial

import numpy as np
import pytest
import torch
from conftest import cases

from layoutrepro.core.errors import UserError
from layoutrepro.tables.gap import FORMS, gap_loss, grid_positions

CASES = cases("gap_loss")


def tensors(case):
    return [torch.tensor(case[key])[None] for key in ("scores", "target", "positions")]


def padded_batch(filler):
    "The first four cases in one batch, with a fifth table that is all padding."
    scores = torch.full((5, 17, 13), -math.inf)
    target, positions = torch.full((5, 17), -100), torch.zeros(5, 13, 2, dtype=torch.long)
    for b, case in enumerate(CASES[:4]):
        [s], [t], [p] = tensors(case)
        scores[b, : len(t), : len(p)], target[b, : len(t)], positions[b, : len(p)] = s, t, p
    scores[target == -100] = filler
    return scores, target, positions


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_known_answers(case):
    for form, expected in case["loss"].items():
        assert gap_loss(*tensors(case), form=form).item() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("filler", [-math.inf, 3.0, math.nan])
@pytest.mark.parametrize("form", FORMS)
def test_padding_takes_no_part(form, filler):
    scores, target, positions = padded_batch(filler)
    loss = gap_loss(scores.requires_grad_(), target, positions, form=form)
    assert loss.item() == pytest.approx(sum(case["loss"][form] for case in CASES[:4]) / 4, abs=1e-5)
    loss.backward()
    expected = torch.zeros_like(scores)
    for b, case in enumerate(CASES[:4]):
        alone, *rest = tensors(case)
        [gradient] = torch.autograd.grad(gap_loss(alone.requires_grad_(), *rest, form=form), alone)
        expected[b, : alone.shape[1], : alone.shape[2]] = gradient[0] / 4
    torch.testing.assert_close(scores.grad, expected)


@pytest.mark.parametrize("form", FORMS)
def test_gradient_matches_finite_differences(form):
    scores, *rest = tensors(CASES[4])
    assert torch.autograd.gradcheck(lambda s: gap_loss(s, *rest, form=form), scores.double().requires_grad_())
    assert torch.autograd.gradgradcheck(
        lambda s: gap_loss(s, *rest, form=form), scores.double().requires_grad_()
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("form", FORMS)
def test_half_precision_with_large_scores(form, dtype):
    scores, *rest = padded_batch(-math.inf)
    half = (300 * scores).to(dtype).requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        loss = gap_loss(half, *rest, form=form)
    loss.backward()
    assert loss.item() == pytest.approx(gap_loss(half.double(), *rest, form=form).item(), rel=1e-5)
    assert half.grad.isfinite().all() and half.grad.any()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("candidates", "right"), [(1, 0), (3, 1), (3, -100)])
def test_degenerate_tables_have_finite_gradients(form, candidates, right):
    scores = torch.ones(1, 1, candidates, requires_grad=True)
    loss = gap_loss(scores, torch.tensor([[right]]), grid_positions("C " * candidates)[None], form=form)
    loss.backward()
    assert scores.grad.isfinite().all() and (loss.item() > 0) == (right == 1)


@pytest.mark.parametrize(("alpha", "total"), [(0.25, 2), (1, 2), (3, 3.25), (64, 60)])
def test_alpha(alpha, total):
    loss = gap_loss(torch.zeros(1, 1, 5), torch.tensor([[0]]), grid_positions("C C C C C")[None], alpha=alpha)
    assert loss.item() == pytest.approx(math.log(1 + total))


def test_arguments_are_left_as_they_were():
    arguments = padded_batch(3.0)
    for form in FORMS:
        gap_loss(*arguments, form=form)
    assert all(map(torch.equal, arguments, padded_batch(3.0)))


def test_mistakes_are_named():
    scores, target, positions = tensors(CASES[1])
    for arguments, options, message in [
        ((scores[0], target[0], positions[0]), {}, "batch, queries"),
        ((scores, target + 1, positions), {}, "0 to 6"),
        ((scores, target - 2, positions), {}, "-100"),
        ((scores, target, positions), {"form": "GAP"}, "Did you mean 'gap'"),
        ((scores, target, positions), {"alpha": 0}, "positive"),
    ]:
        with pytest.raises(UserError, match=message):
            gap_loss(*arguments, **options)


def test_positions_from_pubtabnet_tokens():
    tokens = ["<tbody>", "<tr>", "<td", ' colspan="2"', ">", "</td>", "<td>", "</td>", "</tr>", "</tbody>"]
    assert grid_positions(tokens).tolist() == [[0, 0], [0, 2]]


@pytest.mark.parametrize("form", FORMS)
def test_finite_masks_are_padding_and_nan_is_not(form):
    scores, target, positions = padded_batch(3.0)
    expected = gap_loss(scores, target, positions, form=form)
    for mask in (-1e4, -1e9, torch.finfo().min):
        assert gap_loss(scores.clamp(min=mask), target, positions, form=form) == expected
    scores[0, 0, 0] = math.nan
    assert gap_loss(scores, target, positions, form=form).isnan()
    target[0, 0] = 12
    with pytest.raises(UserError, match="padded candidate"):
        gap_loss(scores, target, positions, form=form)


@pytest.mark.parametrize("form", FORMS)
def test_a_batch_too_large_for_one_pass_is_the_mean_of_its_tables(form):
    torch.manual_seed(0)
    scores, target = torch.randn(5, 500, 500), torch.randint(500, (5, 500))
    arguments = scores, target, torch.randint(30, (5, 500, 2))
    alone = [gap_loss(*(tensor[[b]] for tensor in arguments), form=form) for b in range(5)]
    assert gap_loss(*arguments, form=form).item() == pytest.approx(sum(alone).item() / 5, rel=1e-6)


def test_a_mask_of_minus_ten_thousand_is_left_out_of_the_standard_deviation():
    scores, target = torch.tensor([[[2, 0, -1e4]]]), torch.tensor([[0]])
    expected = math.log(1 + math.exp(-math.sqrt(2)))  # two scores standardise to ±1/√2, and the weight is 1
    for dtype in (torch.float32, torch.bfloat16):
        loss = gap_loss(scores.to(dtype), target, grid_positions("C C C")[None], form="gap_as_released")
        assert loss.item() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("form", FORMS)
def test_function_transforms_and_compilation_give_autograds_gradient(form):
    scores, target, positions = padded_batch(math.nan)
    loss = partial(gap_loss, target=target, positions=positions, form=form)
    transformed = torch.func.grad(loss)(scores)
    compiled = torch.compile(lambda s: loss(s), fullgraph=True, backend="aot_eager")
    [expected], [found] = (torch.autograd.grad(f(scores.requires_grad_()), scores) for f in (loss, compiled))
    torch.compiler.reset()
    torch.testing.assert_close([transformed, found], [expected, expected])


@pytest.mark.parametrize("form", FORMS)
def test_off_the_cpu_no_value_is_waited_for(form):
    scores, target, positions = (tensor.to("meta") for tensor in padded_batch(3.0))  # these have no values
    gap_loss(scores.requires_grad_(), target, positions, form=form).backward()
    assert scores.grad.shape == scores.shape


def test_targets_and_positions_may_be_numpy_arrays():
    scores, target, positions = torch.randn(1, 2, 3), np.array([[0, 2]]), np.array([[[0, 0], [0, 1], [1, 0]]])
    assert gap_loss(scores, target, positions) == gap_loss(
        scores, torch.tensor(target), torch.tensor(positions)
    )
    with pytest.raises(UserError, match="torch.Tensor"):
        gap_loss(scores.numpy(), target, positions)
