import os
import platform

import baseline
import h5py
import make_slide
import numpy as np
import pytest
import timm
import torch
import zarr
from fixtures import write_random_uni
from measuring import cosines
from PIL import Image
from support import cli, states

import wsi_pipeline

FAILURES = {
    "CMU-1-Small-Region.jpeg": "0.00499 µm/px",
    "CropBreastSlide": "264.58 µm/px",
    "TCGA-CR-7395-01A-01-TS1": "--fallback-mpp",
    "test3-DAPI-2-(387)": "fluorescence",
}


@pytest.fixture(scope="session")
def real(data, once):
    """The output folder of the default run on every real slide."""
    return once("real", lambda folder: cli("run", data / "slides", "--out", folder, status=1))


def store(out, name):
    return zarr.open_group(next(out.glob(f"features/resnet50-*/{name}.zarr")), mode="r")


def assert_matches_baseline(slide, group):
    plain = baseline.encode(slide, group["coords"][:], group.attrs["footprint"])
    found = cosines(group["features"][:], plain)
    assert found.mean() >= 0.999 and found.min() >= 0.995


def test_every_real_file_gives_features_or_its_true_cause(real):
    found = states("--out", real)
    assert {name for name, slide in found.items() if slide["status"] == "done"} == {
        "CMU-1-Small-Region", "dicom-cmu1", "dicom-ybr-full", "luna-1065626", "OS-1-detail", "OS-2-ndpi",
    }  # fmt: skip
    assert all(cause in found[name]["message"] for name, cause in FAILURES.items())


def test_features_match_the_baseline_at_x20(data, real):
    assert_matches_baseline(data / "slides/CMU-1-Small-Region.svs", store(real, "CMU-1-Small-Region"))


def test_features_match_the_baseline_at_x40(data, tmp_path, inline):
    for codec in ("jpeg", "j2k"):
        make_slide.write_slide(tmp_path / f"{codec}.svs", 3900, 2900, 0.25, [1, 4], codec, 240)
    wsi_pipeline.extract(tmp_path, out=tmp_path / "out")
    for codec, reduction in (("jpeg", 2), ("j2k", 4)):
        group = store(tmp_path / "out", codec)
        assert (group.attrs["footprint"], group.attrs["reading"]) == (
            1024,
            {"method": "direct", "level": 0, "reduction": reduction},
        )
        assert_matches_baseline(tmp_path / f"{codec}.svs", group)


def test_the_three_copies_of_one_slide_agree(data, real, tmp_path, inline):
    wsi_pipeline.extract(data / "slides/CMU-1-Small-Region.jpeg.tiff", slide_mpp=0.499, out=tmp_path)
    svs = store(real, "CMU-1-Small-Region")
    # The copies were compressed again, so they are the same picture but not the same pixels.
    for copy in (store(real, "dicom-cmu1"), store(real, "dicom-ybr-full"), store(tmp_path, "CMU-1-Small-Region.jpeg")):
        assert np.array_equal(copy["coords"][:], svs["coords"][:])
        assert cosines(copy["features"][:], svs["features"][:]).mean() > 0.995


def test_features_match_tridents_at_the_same_coordinates(data, tmp_path, inline):
    slide, everything = data / "slides/CMU-1-Small-Region.svs", {"segment.method": "all", "tile.min_tissue": 0.01}
    wsi_pipeline.extract(slide, out=tmp_path, settings=everything)
    ours = store(tmp_path, "CMU-1-Small-Region")
    with h5py.File(
        next(path for path in (data / "interchange/trident").rglob("*.h5") if "patches" not in path.name)
    ) as theirs:
        places = [ours["coords"][:].tolist().index(corner) for corner in theirs["coords"][:].tolist()]
        assert cosines(ours["features"][:][places], theirs["features"][:]).mean() >= 0.999


def test_uni_runs_from_a_local_file_and_shares_a_read_with_resnet(data, real, tmp_path):
    weights = write_random_uni(tmp_path / "pytorch_model.bin")
    with torch.device("meta"):
        uni = timm.create_model("vit_large_patch16_224", init_values=1e-5, num_classes=0, dynamic_img_size=True)
    uni.load_state_dict(torch.load(weights), assign=True)
    slide = data / "slides/OS-1-detail.ome.tif"
    cli("run", slide, "--out", tmp_path, "--extractor", "uni", "--extractor", "resnet50", "--weights", f"uni={weights}")
    weights.unlink()

    group = zarr.open_group(next(tmp_path.glob("features/uni-*/*.zarr")), mode="r")
    tile = Image.new("RGB", (group.attrs["footprint"],) * 2, "white")
    tile.paste(Image.fromarray(make_slide.tifffile.imread(slide)))
    with torch.no_grad():
        assert cosines(group["features"][:], uni.eval()(baseline.PREPARE(tile)[None])).min() > 0.999
    assert np.array_equal(store(tmp_path, "OS-1-detail")["features"][:], store(real, "OS-1-detail")["features"][:])


@pytest.mark.skipif(platform.machine() != "x86_64", reason="int8 needs an x86 processor")
def test_int8_is_a_close_set_of_its_own_whatever_the_slides_and_the_processor(data, real, tmp_path):
    slide, name = data / "slides/CMU-1-Small-Region.svs", "CMU-1-Small-Region"
    (folder,) = wsi_pipeline.extract([slide, data / "slides/luna-1065626.svs"], out=tmp_path, precision="int8").features
    assert folder.name not in os.listdir(real / "features")
    assert store(tmp_path, name).attrs["identity"] == store(real, name).attrs["identity"] | {"precision": "int8"}
    for each in (name, "luna-1065626"):
        assert cosines(store(tmp_path, each)["features"][:], store(real, each)["features"][:]).mean() > 0.995
    without_vnni = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    cli("extract", slide, "--precision", "int8", "--out", tmp_path / "alone", env=without_vnni)
    assert cosines(store(tmp_path / "alone", name)["features"][:], store(tmp_path, name)["features"][:]).min() > 0.9999
    with pytest.raises(wsi_pipeline.UsageError, match="only for resnet50"):
        wsi_pipeline.extract(slide, out=tmp_path, precision="int8", extractor="uni")


@pytest.mark.parametrize("tool", ["clam", "trident"])
def test_other_tools_features_come_back_unchanged(data, tmp_path, tool):
    def contents(folder):
        with h5py.File(
            next(path for path in sorted(folder.rglob("*.h5")) if "patches" not in str(path.relative_to(folder)))
        ) as file:
            return file["features"][:].tolist(), file["coords"][:].tolist()

    cli("import", data / "interchange" / tool, "--as", "theirs", "--out", tmp_path / "out")
    cli("export", tmp_path / "back", "--format", tool, "--out", tmp_path / "out")
    assert contents(tmp_path / "back") == contents(data / "interchange" / tool)
