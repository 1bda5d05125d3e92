import json
import pickle
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch

from wsi_pipeline.stages.common.errors import SlideError, StorageError, UsageError
from wsi_pipeline.stages.extract.interchange.bag import ForeignBag
from wsi_pipeline.stages.extract.interchange.finding import find_bags
from wsi_pipeline.stages.extract.interchange.reading import read_bag
from wsi_pipeline.stages.extract.interchange.writing import write_bag

GRID = np.array([[2, 1], [0, 0], [1, 0], [0, 1], [1, 1], [5, 3]])
FEATURES = np.random.default_rng(0).normal(size=(6, 8)).astype(np.float16)
OURS = ForeignBag("a.1 b", FEATURES, GRID * 1024, 1024, 0.2527, 512, 0.5, "resnet50", source="wsi-pipeline")
STAMP = {"unit": "um", "tile_size_um": 256.0, "tile_size_px": 224, "extractor": "uni", "stamp_version": "2.5.0"}
STAMP_1 = {"extractor": "STAMP-extract-1.0.3_ctranspath"}
ROW_BY_ROW = np.array([[1, 0], [2, 0], [3, 0], [0, 1], [1, 1], [4, 1]])


def h5(path, root=None, of_coords=None, **datasets):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file.attrs.update(root or {})
        file.update(datasets)
        if of_coords:
            file["coords"].attrs.update(of_coords)
    return path


def pt(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(content, path)
    return path


def only_bag(folder, slide_mpp=None):
    ((name, path),) = find_bags(folder).items()
    bag = read_bag(name, path, slide_mpp)
    return replace(bag, extra=json.loads(json.dumps(bag.extra, allow_nan=False)))


def assert_same_h5(first, second):
    with h5py.File(first) as a, h5py.File(second) as b:
        assert set(a) == set(b)
        for name in a:
            np.testing.assert_array_equal(a[name][()], b[name][()], strict=True)
            assert dict(a[name].attrs) == dict(b[name].attrs)


def test_real_clam_files_round_trip(data, tmp_path):
    source = data / "interchange/clam"
    bag = only_bag(source)
    assert (bag.source, bag.footprint, bag.features.shape) == ("clam", 256, (195, 1024))
    features, tensor = write_bag(bag, tmp_path, "clam")
    assert_same_h5(source / "C3L-03262-22.h5", features)
    assert torch.equal(torch.load(tensor), torch.load(source / "C3L-03262-22.pt"))


@pytest.mark.parametrize("level", ["", "20x_512px_0px_overlap", "20x_512px_0px_overlap/features_resnet50"])
def test_real_trident_files_round_trip(data, tmp_path, level):
    source = data / "interchange/trident"
    bag = only_bag(source / level)
    assert (bag.id, bag.footprint, bag.tile_size, bag.mpp) == ("CMU-1-Small-Region", 512, 512, 0.5)
    written = write_bag(bag, tmp_path, "trident")
    assert len(written) == 2
    for path in written:
        assert_same_h5(source / path.relative_to(tmp_path), path)


@pytest.mark.parametrize("format", ["clam", "trident", "stamp"])
@pytest.mark.parametrize("tiles", [6, 0])
def test_own_features_come_back_from_every_format(tmp_path, format, tiles):
    written = write_bag(replace(OURS, features=FEATURES[:tiles], coords=OURS.coords[:tiles]), tmp_path, format)
    assert sorted(written) == sorted(path for path in tmp_path.rglob("*") if path.is_file())
    bag = only_bag(tmp_path, slide_mpp=0.2527)
    assert (bag.id, bag.source) == ("a.1 b", format)
    assert bag.features.dtype == (np.float16 if format == "stamp" else np.float32)
    assert bag.footprint == (1013 if format == "stamp" else 1024)
    np.testing.assert_array_equal(bag.features, FEATURES[:tiles])
    np.testing.assert_array_equal(bag.coords, OURS.coords[:tiles], strict=True)


def test_exports_state_their_geometry(tmp_path):
    _, path = write_bag(OURS, tmp_path, "trident")
    assert path == tmp_path / "20x_512px_0px_overlap/features_resnet50/a.1 b.h5"
    with h5py.File(path) as file:
        assert file["coords"].attrs["level0_magnification"] == 40
    with h5py.File(write_bag(OURS, tmp_path, "stamp")[0]) as file:
        assert (file.attrs["unit"], file.attrs["tile_size_um"]) == ("um", 256)
        np.testing.assert_allclose(file["coords"][0], [2048 * 0.2527, 1024 * 0.2527], rtol=1e-6)


@pytest.mark.parametrize("slide_mpp", [None, 0.499])
def test_stamp_microns_export_unchanged(tmp_path, slide_mpp):
    microns = (GRID * 255.987 + 3.3).astype(np.float32)
    source = h5(tmp_path / "in/uni-0a1b2c3d/site/s.h5", STAMP, feats=FEATURES, coords=microns)
    bag = only_bag(tmp_path / "in", slide_mpp)
    np.testing.assert_array_equal(np.rint(bag.coords / bag.footprint), GRID)
    assert bag.footprint == (513 if slide_mpp else 224)
    assert any("--slide-mpp" in warning for warning in bag.warnings) == (slide_mpp is None)
    (path,) = write_bag(bag, tmp_path / "out", "stamp")
    assert_same_h5(source, path)
    with h5py.File(path) as file:
        assert "stamp_version" not in file.attrs


def test_stamp_positions_never_pass_for_level0_pixels(tmp_path):
    h5(tmp_path / "in/s.h5", STAMP, feats=FEATURES, coords=GRID * 256.0)
    bag = only_bag(tmp_path / "in")
    with pytest.raises(SlideError, match="--slide-mpp"):
        write_bag(bag, tmp_path / "out", "clam")
    write_bag(replace(bag, slide_mpp=0.25), tmp_path / "out", "clam")
    np.testing.assert_array_equal(only_bag(tmp_path / "out").coords, GRID * 1024)


def test_stamp_2_0_states_its_tile_size_under_another_name(tmp_path):
    path = h5(tmp_path / "s.h5", {"unit": "um", "tile_size": 256}, feats=FEATURES, coords=GRID * 256)
    np.testing.assert_array_equal(read_bag("s", path, 0.5).coords, GRID * 512)


@pytest.mark.parametrize("rows_first", [False, True])
def test_stamp_1_axes_are_told_by_the_order_of_its_tiles(tmp_path, rows_first):
    coords = ROW_BY_ROW[:, ::-1] if rows_first else ROW_BY_ROW
    path = h5(tmp_path / "s.h5", STAMP_1, feats=FEATURES, coords=coords * 224)
    bag = read_bag("s", path, slide_mpp=0.25, tile_microns=448)
    np.testing.assert_array_equal(bag.coords, ROW_BY_ROW * 1792)
    assert (bag.footprint, bag.mpp, bag.warnings) == (1792, 2, ())


@pytest.mark.parametrize("coords", [GRID, np.c_[np.arange(6), np.zeros(6, int)]], ids=["shuffled", "one line"])
def test_stamp_1_axes_that_cannot_be_told_are_said(tmp_path, coords):
    bag = read_bag("s", h5(tmp_path / "s.h5", STAMP_1, feats=FEATURES, coords=coords * 224), 0.5, 256)
    np.testing.assert_array_equal(bag.coords, coords * 512)
    assert "(row, column)" in bag.warnings[0]


def test_stamp_1_tile_size_is_read_from_its_info_file_and_never_guessed(tmp_path):
    h5(tmp_path / "in/s.h5", STAMP_1, feats=FEATURES, coords=ROW_BY_ROW * 224)
    bag = only_bag(tmp_path / "in", slide_mpp=0.25)
    assert (bag.footprint, bag.mpp, bag.slide_mpp) == (224, None, None) and "--tile-microns" in bag.warnings[0]
    for format in ("clam", "trident", "stamp"):
        with pytest.raises(SlideError, match="--tile-microns"):
            write_bag(bag, tmp_path / "out", format)
    (tmp_path / "in/info.json").write_text(json.dumps({"microns": 448, "patch_size": 224}))
    write_bag(only_bag(tmp_path / "in", slide_mpp=0.25), tmp_path / "out", "stamp")
    np.testing.assert_array_equal(only_bag(tmp_path / "out", slide_mpp=0.25).coords, ROW_BY_ROW * 1792)


@pytest.mark.parametrize(
    ("tile_um", "slide_mpp", "stride", "suffix"),
    [(256, None, 1013, "npz"), ("10x", 0.25, 1013, "npy"), (256, 0.25, 253, "npz")],
)
def test_slideflow_centres_become_corners(tmp_path, tile_um, slide_mpp, stride, suffix):
    footprint = 1013 // stride * stride
    pt(tmp_path / "a.b.pt", torch.tensor(FEATURES))
    save = np.savez if suffix == "npz" else np.save
    save(tmp_path / f"a.b.index.{suffix}", GRID * stride + footprint // 2)
    extractor = {"class": "slideflow.model.extractors.vit.ViTFeatures", "kwargs": {"weights": "/home/x/dino.pth"}}
    config = {"extractor": extractor, "normalizer": {"method": "reinhard"}, "tile_px": 256, "tile_um": tile_um}
    (tmp_path / "bags_config.json").write_text(json.dumps(config))
    bag = only_bag(tmp_path, slide_mpp)
    np.testing.assert_array_equal(bag.coords, GRID * stride)
    assert (bag.footprint, bag.tile_size, bag.mpp, bag.encoder) == (footprint, 256, 1, "ViTFeatures-dino.pth-reinhard")


def test_a_slideflow_index_that_does_not_fit_its_bag_is_named(tmp_path):
    path, index = pt(tmp_path / "a.pt", torch.tensor(FEATURES)), tmp_path / "a.index.npz"
    np.savez(index, np.zeros((6, 2), int))
    assert read_bag("a", path).coords is None and ".npz" in read_bag("a", path).warnings[0]
    np.savez(index, GRID[:5])
    for content in (index.read_bytes(), index.read_bytes()[:50]):
        index.write_bytes(content)
        with pytest.raises(SlideError, match=index.name):
            read_bag("a", path)


def test_clam_footprint_comes_from_its_own_patches_file(tmp_path):
    overlapping = GRID * 512
    path = h5(tmp_path / "feats/h5_files/s.h5", features=FEATURES, coords=overlapping.astype(np.int32))
    attributes = {"patch_size": 256, "patch_level": 1, "downsample": [4.0001, 4.0002]}
    h5(tmp_path / "patches/s.h5", of_coords=attributes, coords=overlapping)
    bag = only_bag(tmp_path, 0.25)
    assert (bag.footprint, bag.tile_size, bag.mpp) == (1024, 256, 1.0)
    h5(tmp_path / "patches/s.h5", of_coords=attributes, coords=GRID * 1024)
    assert read_bag("s", path).footprint == 512


def test_h5_is_preferred_and_lone_pt_files_are_kept(tmp_path):
    twin = h5(tmp_path / "h5_files/a.h5", features=FEATURES, coords=GRID)
    h5(tmp_path / "h5_files/b.h5", coords=GRID)
    first, second = (pt(tmp_path / f"pt_files/{name}.pt", torch.ones(2, 8)) for name in "ab")
    (tmp_path / "pt_files/._a.pt").write_text("resource fork")
    h5(tmp_path / "slide_features_titan/a.h5", features=FEATURES[0])
    assert find_bags(tmp_path) == {"a": twin, "b": second}
    assert "h5_files" in read_bag("a", first).warnings[0]


def test_linked_folders_are_followed_once(tmp_path):
    pt(tmp_path / "elsewhere/a.pt", torch.ones(2, 8))
    (tmp_path / "cohort").mkdir()
    (tmp_path / "cohort/site").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "cohort/loop").symlink_to(tmp_path / "cohort")
    assert list(find_bags(tmp_path / "cohort")) == ["a"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["t/features_uni/a.pt", "t/features_virchow/b.pt"], "t/features_uni, t/features_virchow"),
        (["pt_files/plip/a.pt", "pt_files/resnet50/b.pt"], "pt_files/plip, pt_files/resnet50"),
        (["one/a.pt", "two/a.pt"], "more than one file for a, in one, two"),
        ([], "no tile features"),
    ],
)
def test_folders_that_are_not_one_set_are_refused(tmp_path, files, message):
    for name in files:
        pt(tmp_path / name, torch.ones(2, 8))
    with pytest.raises(UsageError, match=message):
        find_bags(tmp_path)


def test_stamp_encoders_are_not_mixed(tmp_path):
    h5(tmp_path / "x/a.h5", STAMP, feats=FEATURES)
    h5(tmp_path / "y/b.h5", STAMP | {"extractor": "ctranspath"}, feats=FEATURES)
    with pytest.raises(UsageError, match=r"x \(uni\), y \(ctranspath\)"):
        find_bags(tmp_path)


@pytest.mark.parametrize(
    "content",
    [torch.tensor(FEATURES), torch.tensor(FEATURES).float().requires_grad_(), FEATURES, {"features": FEATURES}],
)
def test_plain_bags(tmp_path, content):
    bag = read_bag("s", pt(tmp_path / "s.pt", content))
    np.testing.assert_array_equal(bag.features, FEATURES)
    assert write_bag(bag, tmp_path, "clam") == [tmp_path / "pt_files/s.pt"]


class MakesAFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("kind", ["torch", "inside an array", "bare pickle"])
def test_a_pickle_is_never_executed(tmp_path, kind):
    marker, path = tmp_path / "marker", tmp_path / "s.pt"
    if kind == "bare pickle":
        path.write_bytes(pickle.dumps(MakesAFile(marker), protocol=2))
    else:
        pt(path, MakesAFile(marker) if kind == "torch" else np.array([MakesAFile(marker)]))
    with pytest.raises(SlideError, match="never loaded"):
        read_bag("s", path)
    assert not marker.exists()
    pickle.loads(pickle.dumps(MakesAFile(marker)))
    assert marker.exists()


@pytest.mark.parametrize(
    ("root", "datasets", "message"),
    [
        ({}, {"features": np.array([[1, np.nan], [1, 2]])}, "1 of 2 tiles"),
        ({}, {"features": FEATURES[0]}, "whole slide"),
        ({"feat_type": "patient"}, {"feats": FEATURES[:1]}, "whole slide"),
        ({}, {"features": np.stack([FEATURES, FEATURES])}, r"\[2, 6, 8\]"),
        ({}, {"features": GRID}, "floating point"),
        ({}, {"features": FEATURES, "coords": GRID[:5]}, "6 tiles"),
        ({}, {"features": FEATURES, "coords": GRID / 3}, "fractional"),
        ({}, {"feats": FEATURES, "coords": GRID * 256}, "microns"),
    ],
)
def test_a_bad_file_fails_by_name(tmp_path, root, datasets, message):
    with pytest.raises(SlideError, match=rf"bad\.h5.*{message}"):
        read_bag("bad", h5(tmp_path / "bad.h5", root, **datasets))


@pytest.mark.parametrize("kept", [0, 40, 900])
def test_truncated_files_are_listed_and_fail_alone(tmp_path, kept):
    for path in (h5(tmp_path / "a.h5", features=FEATURES), pt(tmp_path / "b.pt", torch.ones(50, 8))):
        path.write_bytes(path.read_bytes()[:kept])
    found = find_bags(tmp_path)
    assert list(found) == ["a", "b"]
    for name, path in found.items():
        with pytest.raises(SlideError, match=path.name):
            read_bag(name, path)


@pytest.mark.parametrize(
    ("format", "change", "message"),
    [
        ("trident", {"coords": None}, "no tile coordinates"),
        ("stamp", {"coords": None}, "no tile coordinates"),
        ("stamp", {"slide_mpp": None}, "--slide-mpp"),
        ("trident", {"slide_mpp": None, "mpp": None}, "--slide-mpp"),
        ("stamp", {"features": np.full((6, 8), 1e5)}, "too large"),
    ],
)
def test_export_names_what_is_missing_and_writes_nothing(tmp_path, format, change, message):
    with pytest.raises(SlideError, match=message):
        write_bag(replace(OURS, **change), tmp_path, format)
    assert not list(tmp_path.iterdir())


def test_a_failed_write_leaves_no_file(tmp_path, monkeypatch):
    def full_disk(*args, **kwargs):
        raise OSError("No space left on device")

    monkeypatch.setattr("pathlib.Path.replace", full_disk)
    with pytest.raises(StorageError, match="No space"):
        write_bag(OURS, tmp_path, "stamp")
    assert not list(tmp_path.glob("*/*"))


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("tiles", [1, 6])
def test_a_batch_axis_of_one_is_dropped(tmp_path, axis, tiles):
    features, coords = (np.expand_dims(each[:tiles], axis) for each in (FEATURES, GRID * 256))
    tensors = {"features": torch.from_numpy(features), "coords": torch.from_numpy(coords)}
    for path in (h5(tmp_path / "a.h5", features=features, coords=coords), pt(tmp_path / "a.pt", tensors)):
        bag = read_bag("a", path)
        np.testing.assert_array_equal(bag.features, FEATURES[:tiles], strict=True)
        np.testing.assert_array_equal(bag.coords, GRID[:tiles] * 256)
