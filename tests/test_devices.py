"The branches that only a GPU reaches, taken by simulation."

import os
from dataclasses import astuple, replace

import numpy as np
import pytest
import torch
from conftest import run, write_pubtables
from torch.multiprocessing.reductions import StorageWeakRef

from layoutrepro.core.device import Hardware, best_hardware
from layoutrepro.core.errors import UserError
from layoutrepro.core.parallel import run_all
from layoutrepro.core.training import Schedule, as_arrays
from layoutrepro.experiments.tables import sweeps
from layoutrepro.experiments.tables.runs import PointerRun, new_network, trained_weights
from layoutrepro.experiments.tables.sweeps import ON_REQUEST, planned_runs
from layoutrepro.repro.profiles import Experiment
from layoutrepro.repro.results import stored_result
from layoutrepro.repro.runner import NOTEBOOKS
from layoutrepro.tables.pointer.dataset import Corpus
from layoutrepro.tables.pointer.inputs import Example, batch_examples, make_inputs, make_targets, on_device
from layoutrepro.tables.pointer.model import PointerConfig, PointerNetwork, SwinConfig
from layoutrepro.tables.pointer.train import (
    PAPER_SCHEDULE,
    PointerLoss,
    Training,
    losses,
    train_on_all_devices,
)
from layoutrepro.tables.typesetting import generated_table


@pytest.mark.parametrize(
    ("cuda", "mps", "bf16", "expected"),
    [
        (2, False, True, ("cuda", "bf16", 2)),
        (1, False, False, ("cuda", "fp32", 1)),
        (0, True, True, ("mps", "fp32", 1)),
    ],
)
def test_the_best_device_is_found(monkeypatch, cuda, mps, bf16, expected):
    monkeypatch.delenv("LAYOUTREPRO_DEVICE", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: cuda)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: bf16)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
    assert astuple(best_hardware()) == expected and best_hardware().most_workers == 1
    monkeypatch.setenv("LAYOUTREPRO_DEVICE", "cpu")
    assert best_hardware().device == "cpu"


@pytest.mark.parametrize("on_cluster", [False, True], ids=["local", "dask"])
def test_the_command_trains_as_it_would_on_a_gpu(on_cluster, request, tmp_path, empty_cache):
    options = ["--scheduler", request.getfixturevalue("dask")] if on_cluster else []
    options += ["--profile", "smoke", "--only", "gap_image", "--only", "layout_controls", "--out", tmp_path]
    done = run("layoutrepro", "reproduce", *options, env=os.environ | {"LAYOUTREPRO_DEVICE": "cpu:0"})
    assert done.returncode == 0, done.stderr
    for name in ("gap_image", "layout_controls"):
        assert stored_result(tmp_path / "results", name).hardware.str.startswith("cpu:0").all()


@pytest.mark.parametrize("on_cluster", [False, True], ids=["local", "dask"])
def test_two_devices_inside_a_worker_train_as_one_does(on_cluster, request, empty_cache):
    config, corpus = (
        PointerConfig(16, 1, 2, SwinConfig(32, 4, 8, (1,), (1,), 4), "tags"),
        Corpus(most=(7, 1), images=True),
    )
    shared = PointerRun(
        corpus, config, Schedule(4, 3, 1e-2), int(on_cluster), Hardware("cpu:0", count=2), PointerLoss("gap")
    )
    [found] = run_all(
        trained_weights, [(shared,)], workers=1, scheduler=on_cluster and request.getfixturevalue("dask")
    )
    alone, start = (
        trained_weights(replace(shared, hardware=Hardware())),
        as_arrays(new_network(shared).state_dict()),
    )
    found, alone, start = (
        np.concatenate([weights[name].ravel() for name in start]) for weights in (found, alone, start)
    )
    assert np.linalg.norm(found - alone) < 0.02 * np.linalg.norm(alone - start)


def test_a_failed_device_is_one_line_and_hangs_nothing(tmp_path):
    sample = generated_table(0)
    examples, schedule = [Example(make_inputs(sample, None), make_targets(sample))], Schedule(1, 2, 1e-2)
    training = Training(
        examples, np.array([[0, 99]]), schedule, PointerLoss(), Hardware(count=2), tmp_path / "checkpoint"
    )
    with pytest.raises(UserError, match="training process failed"):
        train_on_all_devices(PointerNetwork(PointerConfig(8, 1, 1, None)), training)


def test_a_batch_at_the_papers_size_fits_a_24_gb_gpu():
    "Meta tensors have shapes but no memory. We add up what autograd keeps for the backward pass."
    sample = max((generated_table(number, image=True) for number in range(40)), key=lambda s: len(s.bounds))
    config, kept = PointerConfig(), {}
    batch = batch_examples(
        [Example(make_inputs(sample, None), make_targets(sample))] * config.micro_batch, config.side
    )

    def keep(tensor):
        kept[StorageWeakRef(tensor.untyped_storage())] = tensor.untyped_storage()
        return tensor

    network = PointerNetwork(config).to("meta")
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        inputs, targets = on_device(batch, "meta")
        losses(network(inputs, targets), targets, PointerLoss("gap"))
    activations = sum(storage.nbytes() for storage in kept.values())
    optimiser = 4 * sum(weights.nbytes for weights in network.parameters())  # with gradients and two moments
    assert activations * PAPER_SCHEDULE.batch / config.micro_batch > 100e9
    assert activations + optimiser < 18e9  # in fp32, leaving room for temporaries


def test_the_paper_profile_plans_the_papers_pairs_and_passes_over_samples(tmp_path):
    write_pubtables(tmp_path / "tables" / "pubtables")
    (lines := tmp_path / "tables" / "pubtabnet" / "PubTabNet_Examples.jsonl").parent.mkdir()
    lines.write_text('{"split": "train"}\n')
    paper = Experiment("paper", tmp_path)
    assert "4 runs of 150,000 steps, on generated, real-pubtables." in planned_runs(paper)
    lines.write_text('{"split": "train"}\n{"split": "val"}\n')
    assert "4 runs of 150,000 steps, on generated, real-pubtabnet." in planned_runs(paper)
    assert "1 run of 150,000 steps and 12 runs of 15,000" in planned_runs(paper, ["gap_variants"])


def test_the_paper_profile_redraws_what_goes_beyond_the_paper(tmp_path, empty_cache):
    for name in (*ON_REQUEST, "gap_pointer"):
        assert "BEYOND_THE_PAPER" in NOTEBOOKS[name].read_text(encoding="utf-8")
    done = run("papermill", NOTEBOOKS["gap_image"], "out.ipynb", "-p", "profile", "paper", cwd=tmp_path)
    assert done.returncode == 0 and not empty_cache.exists(), done.stderr


def test_a_wide_network_without_an_image_takes_micro_batches_too():
    assert PointerConfig(image=None).micro_batch <= 8 and sweeps.SMALL_SCALE.config.micro_batch >= 64
    assert "runs small in every profile" in planned_runs(Experiment("paper", seed_count=2), ["gap_pointer"])
