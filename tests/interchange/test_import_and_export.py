"""The `import` and `export` commands, on small files."""

import json
import os
from pathlib import Path

import h5py
import numpy as np
import pytest
from support import stores, write_bag, write_bags

import wsi_pipeline
from wsi_pipeline.features.places import store_at
from wsi_pipeline.features.records import Store
from wsi_pipeline.stages.common.digests import digest
from wsi_pipeline.upgrade.old_records import IMPORTED_STORE_FIELDS

pytestmark = pytest.mark.usefixtures("here")
CORNERS = np.array([(x, y) for y in range(2) for x in range(3)])


def contents(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in Path(folder).rglob("*") if path.is_file()}


def test_no_bad_file_stops_the_others():
    write_bags("bags", 2)
    with h5py.File("bags/huge.h5", "w") as h5:
        h5.create_dataset("features", (1 << 33, 1536), "float32", chunks=(64, 1536))
    with h5py.File("bags/group.h5", "w") as h5:
        h5.create_group("features")
    with h5py.File("bags/far.h5", "w") as h5:
        h5.update({"features": np.ones((1, 32)), "coords": [[1e30, 0]]})
    write_bag(f"bags/{'x' * 252}.h5", np.ones((2, 32)))
    write_bag(os.fsdecode(b"bags/caf\xe9.h5"), np.ones((2, 32)))
    Path(os.fsdecode(b"bags/na\xefve.pt")).write_text("no tensor")
    Path("bags/link.h5").symlink_to("gone.h5")
    os.mkfifo("bags/pipe.h5")
    result = wsi_pipeline.import_features("bags", "f")
    assert set(result.failed) == {"huge", "group", "far", "x" * 252, "na\\xefve", "link", "pipe"}
    assert result.counts["bags"] == (3, 0, 7)
    assert "too large for the memory" in result.failed["huge"]
    assert sorted(path.stem for path in result.features[0].glob("*.zarr")) == ["caf\\xe9", "s00", "s01"]


def test_stamp_1_bags_of_an_earlier_release_lose_their_guessed_place_until_imported_again():
    Path("bags").mkdir()
    for number in range(2):
        with h5py.File(f"bags/s{number}.h5", "w") as h5:
            h5.attrs["extractor"] = "STAMP-extract-1.0.3_ctranspath"
            h5.update({"feats": np.full((6, 8), number, "float16"), "coords": CORNERS[:, ::-1] * 224})
    (folder,) = wsi_pipeline.import_features("bags", "f", slide_mpp=0.5, tile_microns=256).features
    for path in folder.glob("*.zarr/zarr.json"):
        document = json.loads(path.read_text())
        old = {name: value for name, value in document["attributes"].items() if name in IMPORTED_STORE_FIELDS}
        old["format"] = 2
        path.write_text(json.dumps(document | {"attributes": old | {"checksum": digest(old)}}))
    opened = store_at(folder / "s0.zarr").read_record(Store)
    assert (opened.slide_mpp, opened.identity.mpp) == (None, None) and "Import them again" in opened.warnings[0]
    assert "--tile-microns" in wsi_pipeline.export_features("theirs", "stamp").failed["s0"]

    assert not wsi_pipeline.import_features("bags", "f", slide_mpp=0.5, tile_microns=448).failed
    assert [coords for _, coords in stores("wsi-out").values()] == [(CORNERS * 896).tolist()] * 2


def test_a_set_takes_a_new_description_only_for_the_same_features_and_all_of_them():
    write_bags("bags", 3)
    wsi_pipeline.import_features("bags", "f")
    assert not wsi_pipeline.import_features("bags", "f", encoder="uni").failed
    write_bags("others", 3, seed=1)
    assert len(wsi_pipeline.import_features("others", "f", encoder="virchow").failed) == 3
    Path("bags/s02.h5").unlink()
    assert len(wsi_pipeline.import_features("bags", "f", encoder="virchow").failed) == 2
    with pytest.raises(wsi_pipeline.UsageError, match="--tile-microns is for STAMP 1"):
        wsi_pipeline.import_features("bags", "f", tile_microns=256)


@pytest.mark.parametrize("format", ["clam", "trident", "stamp"])
def test_export_completes_its_own_files_and_never_writes_over_others(format):
    for seed, out in enumerate("ab"):
        write_bags(f"bags-{out}", 2, seed=seed, step=256)
        wsi_pipeline.import_features(f"bags-{out}", "f", encoder="uni", slide_mpp=0.5, out=out)
    wsi_pipeline.export_features("theirs", format, out="a")
    complete = contents("theirs")
    for path in Path("theirs").rglob("s00*"):
        path.unlink()
    partial = contents("theirs")

    for other_format in ("clam", "trident", "stamp"):
        with pytest.raises(wsi_pipeline.UsageError, match=r"other features.*s01"):
            wsi_pipeline.export_features("theirs", other_format, out="b")
    assert contents("theirs") == partial
    assert not wsi_pipeline.export_features("theirs", format, out="a").failed
    assert contents("theirs").keys() == complete.keys() and contents("theirs").items() >= partial.items()
    assert not wsi_pipeline.export_features("theirs", "stamp", out="a").failed
