import os
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import numpy as np
import pytest
import torch
from conftest import run

from layoutrepro.core.device import Hardware
from layoutrepro.core.errors import UserError
from layoutrepro.pages import training
from layoutrepro.pages.backbones import DepthwiseConv, freeze, learning, load_backbone, split_frozen
from layoutrepro.pages.training import TOY, Recipe, fine_tune, new_classifier

TINY = Recipe("test_convnext", pretrained=False, side=64, frozen_layers=2, batch=4, head_steps=3, steps=3)
VIEWS, TARGETS = np.random.default_rng(0).random((8, 40, 40)) > 0.5, np.arange(8) % 3


def trained(recipe=TINY, seed=0, precision="fp32"):
    return fine_tune(VIEWS, TARGETS, 3, recipe, seed, Hardware("cpu", precision))


@pytest.mark.parametrize(
    "name", ["test_convnext", "test_resnet", "test_efficientnet", "vit_tiny_patch16_224"]
)
def test_backbones_are_cut_exactly_and_frozen_layers_stay_frozen(name):
    model, pages = load_backbone(name, 3, 64, pretrained=False), torch.rand(2, 3, 64, 64)
    freeze(model, 2)
    early, late = split_frozen(model)
    assert learning(early) == {False} and torch.equal(late(early(pages)), model(pages))

    before = trained(replace(TINY, backbone=name, head_steps=0, steps=0)).network
    after = trained(replace(TINY, backbone=name)).network
    for old, new in zip(before.parameters(), after.parameters()):
        assert new.requires_grad or torch.equal(old, new)
    assert any(not torch.equal(old, new) for old, new in zip([*before.parameters()][:-2], after.parameters()))


def test_a_backbone_that_cannot_be_traced_still_trains():
    classifier = trained(replace(TINY, backbone="test_vit"))
    assert split_frozen(classifier.network)[1] is classifier.network
    assert len(classifier.losses) == 6 and np.isfinite(classifier.losses).all()


def test_the_first_stage_trains_the_head_alone():
    before, after = (trained(replace(TINY, head_steps=n, steps=0)).network.state_dict() for n in (0, 3))
    assert {name for name in before if not torch.equal(before[name], after[name])} == {
        "head.fc.weight",
        "head.fc.bias",
    }


@pytest.mark.parametrize("name", ["test_convnext", "test_resnet"])
def test_the_fast_path_learns_what_the_plain_one_does(name, monkeypatch):
    recipe = replace(TINY, backbone=name)
    fast = trained(recipe)
    monkeypatch.setattr(training, "split_frozen", lambda model: (torch.nn.Identity(), model))
    monkeypatch.setattr(training, "speed_up_depthwise", lambda model: None)
    plain = trained(recipe)
    assert fast.losses == pytest.approx(plain.losses, abs=1e-4)
    assert np.allclose(fast.probabilities(VIEWS), plain.probabilities(VIEWS), atol=1e-4)


def test_convnext_gets_the_quick_gradient():
    assert any(isinstance(m, DepthwiseConv) for m in new_classifier(TINY, 3, Hardware()).network.modules())


def test_seeds_decide_the_result_and_leave_the_callers_random_state_alone():
    state = torch.get_rng_state()
    assert trained().losses == trained().losses != trained(seed=1).losses
    assert torch.equal(state, torch.get_rng_state())


def test_bf16_follows_fp32():
    half, single = trained(precision="bf16").losses, trained().losses
    assert half != single and half == pytest.approx(single, abs=0.05)


def test_bad_targets_are_refused():
    for targets in (TARGETS[:4], TARGETS + 1, ["C"] * 8):
        with pytest.raises(UserError):
            fine_tune(VIEWS, targets, 3, TINY)


def test_without_the_hub_there_is_an_error_and_no_untrained_model(tmp_path):
    code = (
        "from layoutrepro.pages.backbones import load_backbone; load_backbone('convnext_tiny.fb_in1k', 8, 96)"
    )
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}
    done = run("python", "-c", code, env=os.environ | offline)
    assert "UserError: Cannot get the pretrained weights" in done.stderr.splitlines()[-1]


def test_the_hub_is_asked_even_if_its_timeout_is_set_to_years(tmp_path):
    asked = []

    class EmptyHub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            asked.append(self.path)
            self.send_error(404)

    code = "from layoutrepro.pages.backbones import load_backbone; load_backbone('resnet18.a1_in1k', 8, 96)"
    settings = {"HF_HUB_OFFLINE": "0", "HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}
    with HTTPServer(("127.0.0.1", 0), EmptyHub) as hub:
        Thread(target=hub.serve_forever, daemon=True).start()
        settings |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HUB_ETAG_TIMEOUT": str(10**9)}
        run("python", "-c", code, env=os.environ | settings)
        hub.shutdown()
    assert "/timm/resnet18.a1_in1k/resolve/main/model.safetensors" in asked


def test_training_learns_an_easy_task():
    targets = np.arange(48) % 3
    views = np.random.default_rng(0).random((48, 32, 32)) / 4 + targets[:, None, None] / 3
    recipe = replace(TOY, head_steps=40, steps=40)
    found = fine_tune(views[:36], targets[:36], 3, recipe, hardware=Hardware()).probabilities(views[36:])
    assert found.argmax(axis=1).tolist() == targets[36:].tolist()


def test_a_rare_class_weighs_as_much_as_a_common_one():
    head, inputs, targets = torch.nn.Linear(1, 2), torch.zeros(10, 1), torch.tensor([0] * 9 + [1])
    training.train_stage(head, inputs, targets, torch.arange(10).repeat(200, 1), 0.1, Hardware())
    assert head.bias.softmax(dim=0).tolist() == pytest.approx([0.5, 0.5], abs=0.02)
