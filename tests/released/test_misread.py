"""Stores that a release made from wrong pixels are made again, and its other stores are not."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tifffile
from fixtures import tissue_pixels, write_svs

import wsi_pipeline
from wsi_pipeline.upgrade import misread

pytestmark = pytest.mark.usefixtures("here", "inline")


def test_only_the_misread_slides_are_encoded_again_and_only_once(checkout, tiny, capsys, monkeypatch):
    pixels = tissue_pixels(768, 768, dark=0.8)
    write_svs(Path("in/sound.svs"), pixels)
    with tifffile.TiffFile(write_svs(Path("in/ycbcr.svs"), pixels, subsampling=(1, 1)), mode="r+b") as tiff:
        tiff.pages[0].tags["PhotometricInterpretation"].overwrite(tifffile.PHOTOMETRIC.RGB)
    facts = {"axes": "CYX", "PhysicalSizeX": 0.5, "Channel": {"Color": [65535, 16711935, -16776961]}}
    tifffile.imwrite("in/bgr.ome.tif", pixels.transpose(2, 0, 1)[::-1], photometric="minisblack", metadata=facts)
    command = ["extract", "in", "--tile-size", "256", "--set", "segment.method=all", *tiny]
    released = os.environ | {"PYTHONPATH": str(checkout(2))}
    subprocess.run([sys.executable, "-m", "wsi_pipeline", *command], env=released, check=True)
    (old_set,) = os.listdir("wsi-out/features")
    Path("in").rename("moved")  # The files are first seen again by a job, not by the folder's upgrade.

    flags = {"extractor": tiny[1], "weights": tiny[3], "tile_size": 256, "settings": {"segment.method": "all"}}
    wsi_pipeline.extract("moved", **flags)
    said = capsys.readouterr().err
    assert said.count("made again: an earlier release read it in the wrong colours") == 2
    assert "Encoded 18 tiles" in said
    assert list(wsi_pipeline.open_features("wsi-out", old_set)) == ["sound"]
    features = wsi_pipeline.open_features("wsi-out")
    true = np.asarray(features["sound"].features, float)
    for name in ("ycbcr", "bgr"):
        assert np.abs(np.asarray(features[name].features, float) - true).mean() < 0.03 * np.abs(true).mean()

    monkeypatch.delattr(misread, "why_misread")
    assert wsi_pipeline.extract("moved", **flags).counts["slides"].cached == 3
