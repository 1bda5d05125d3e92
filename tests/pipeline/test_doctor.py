import json
import os
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import wsi_pipeline
from wsi_pipeline.reports.diagnosis import Check, cores_needed
from wsi_pipeline.stages.aggregate.training import trial
from wsi_pipeline.stages.extract import trials, tuning
from wsi_pipeline.stages.extract.cpu.fused_resnet import FusedResNet
from wsi_pipeline.stages.extract.encoders.catalogue import ENCODERS


@pytest.fixture(autouse=True)
def quick(tmp_path, monkeypatch, inline, uncharted):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(ENCODERS, "uni", replace(ENCODERS["uni"], arguments=ENCODERS["uni"].arguments | {"depth": 1}))
    for module, name, value in (
        (trials, "SECONDS", 0),
        (trials, "ACROSS", 1),
        (trials, "DOWN", 1),
        (trial, "TILES", 200),
    ):
        monkeypatch.setattr(module, name, value)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def test_the_full_check_needs_no_weights_and_writes_its_figures(tmp_path):
    checks = wsi_pipeline.doctor(full=True, json_file="node.json", extractor="uni")
    assert [check for check in checks if not check.ok] == [] and os.listdir() == ["node.json"]
    figures = {check["name"]: check["figures"] for check in json.loads((tmp_path / "node.json").read_text())["checks"]}
    assert all(figures[name]["cosine"] > 0.999 and figures[name]["tiles_per_second"] for name in ("resnet50", "uni"))
    assert all(figures[name]["gradient_cosine"] > 0.99 for name in ("deltamil", "querent"))
    assert figures["whole run"]["slides"] == 6
    assert figures["reading"]["JPEG"]["all_cores"] and figures["reading"]["JPEG 2000"]["one_core"]


def test_wrong_kernels_fail_it(monkeypatch):
    forward, step = FusedResNet.forward, trial._step

    def wrong_gradients(model, bag, dtype):
        embedding, gradient = step(model, bag, dtype)
        tried = torch.bfloat16 if trial.trains_in_bfloat16(model) else torch.float32
        return embedding, gradient.roll(1) if dtype == tried else gradient

    # Right on the single probe that loading checks, and wrong in a batch.
    monkeypatch.setattr(FusedResNet, "forward", lambda self, images: forward(self, images).roll(len(images) - 1, 1))
    monkeypatch.setattr(tuning.ClassTokenBlock, "forward", lambda self, tokens: -tokens)
    monkeypatch.setattr(trial, "_step", wrong_gradients)
    monkeypatch.setattr("wsi_pipeline.commands.doctor.run", lambda *_, **__: SimpleNamespace(failed={"a": "no memory"}))
    failed = {check.name for check in wsi_pipeline.doctor(full=True, device="cpu") if not check.ok}
    assert failed == {"resnet50", "uni", "deltamil", "querent", "cores needed", "whole run"}


def test_cores_are_counted_from_the_rate_of_a_busy_node():
    figures = {
        "reading": {"cores": 8, "JPEG": {"one_core": 200, "all_cores": 1200}},
        "resnet50": {"device": "cuda:0", "tiles_per_second": 9000},
        "uni": {"device": "cuda:0", "tiles_per_second": 1400},
    }
    detail, needed = cores_needed({name: Check(name, True, "", found) for name, found in figures.items()})
    assert needed == {"resnet50": {"JPEG": 61}, "uni": {"JPEG": 11}} and "uni: 11 for JPEG" in detail
