import json
import os
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest
import shapely
import zarr
from fixtures import tissue_pixels, write_small_cohort, write_svs
from support import cli, corrupt, full_disk, states, stores

import wsi_pipeline
from wsi_pipeline.features.identity import fingerprint
from wsi_pipeline.features.sources import find_slides, shard_of

pytestmark = pytest.mark.usefixtures("here")


def touch(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(name)


def test_ids_stay_intact(capsys):
    touch(
        *(
            f"in/{name}"
            for name in (
                "a.1.svs",
                "a.2.SVS",
                "a b.svs",
                "007.ome.tif",
                "deep/7.ndpi",
                "._a.svs",
                "x.isyntax",
                "notes.txt",
            )
        )
    )
    for source in ("in", "in/**/*"):
        assert [slide.id for slide in find_slides([source, "in/a.1.svs"])] == ["007", "7", "a b", "a.1", "a.2"]
    assert "x.isyntax" in capsys.readouterr().err


def test_two_slides_with_one_id_are_refused_naming_both():
    touch("a.svs", "a.tiff")
    with pytest.raises(wsi_pipeline.UsageError, match=r"a\.svs and .*a\.tiff"):
        wsi_pipeline.run(".")


@pytest.mark.parametrize("seed", range(5))
def test_shards_are_even_and_cover_each_slide_once_in_any_order(seed):
    rng = np.random.default_rng(seed)
    touch(*(names := [f"{number}.svs" for number in rng.choice(1000, rng.integers(1, 40), replace=False)]))
    count = int(rng.integers(1, 9))
    shards = [shard_of(find_slides(rng.permutation(names).tolist()), f"{index}/{count}") for index in range(count)]
    assert sorted(slide.path.name for shard in shards for slide in shard) == sorted(names)
    assert np.ptp([len(shard) for shard in shards]) <= 1


def test_a_mirax_slide_is_known_by_its_data_files():
    touch("a.mrxs", "a/Slidedat.ini", "a/Data0000.dat")
    before = fingerprint(*find_slides(["a.mrxs"]))
    Path("a/Data0000.dat").write_text("another scan!!")
    assert fingerprint(*find_slides(["a.mrxs"])) != before


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--labels", "labels.csv", "--target", "lable"], "lable"),
        (["--target", "label"], "--labels"),
        (["--extractor", "resnet5"], "Choose from resnet50"),
        (["--aggregator", "delta"], "deltamil"),
        (["--out", "labels.csv/out"], "Cannot write"),
        (["--labels", "labels.csv", "--target", "label", "--name", "../up"], "--name"),
        (["--labels", "labels.csv", "--target", "label", "--shard", "0/2"], "--shard"),
        (["--extractor", "uni", "--weights", "missing.bin"], "no such file"),
        (["--weights", "labels.csv"], "does not load as resnet50"),
        (["--model", "slides"], "model.json"),
        (["--set", "nonsense"], "KEY=VALUE"),
        (["missing.svs"], "no such file"),
    ],
)
def test_a_wrong_call_is_refused_before_any_slide_is_read(flags, message):
    write_small_cohort(Path(), 10, 256, 256)
    assert message in cli("run", "slides", *flags, status=2).stderr
    assert not Path("wsi-out/tissue").exists()


def test_gated_weights_say_how_to_get_them():
    class Gate(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(401)
            self.send_header("X-Error-Code", "GatedRepo")
            self.end_headers()

    touch("a.svs")
    with HTTPServer(("127.0.0.1", 0), Gate) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = os.environ | {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": "empty", "HF_TOKEN": ""}
        refused = cli("run", "a.svs", "--extractor", "uni", status=2, env=env).stderr
        offline = cli("download", "uni", status=2, env=env | {"HF_HUB_OFFLINE": "1"}).stderr
        hub.shutdown()
    assert "no access" in refused and "not in the local cache" in offline
    assert all("huggingface.co/MahmoodLab/UNI" in text and "--weights" in text for text in (refused, offline))


def test_each_bad_slide_fails_alone_and_is_retried(tiny):
    pixels = tissue_pixels(1920, 1920)
    for name in ("sound", "scratched", "ruined", "short"):
        write_svs(Path(f"slides/{name}.svs"), pixels)
    corrupt("slides/scratched.svs", [27], how="middle")
    corrupt("slides/ruined.svs", range(18, 23))
    os.truncate("slides/short.svs", 100_000)
    write_svs(Path("slides/blank.svs"), np.full_like(pixels, 240))
    touch("slides/text.svs")
    Path("slides/gone.svs").symlink_to("nowhere")
    command = ["run", "slides", "--tile-size", 128, "--set", "max_damage=0.06", *tiny]
    assert "3 computed, 0 cached, 4 failed" in cli(*command, status=1).stderr

    found = states()
    assert {name: slide["status"] for name, slide in found.items() if slide["status"] != "failed"} == {
        "blank": "no_tissue",
        "scratched": "done",
        "sound": "done",
    }
    for name, cause in {"ruined": "corrupt", "short": "damaged", "text": "can open it", "gone": "No such file"}.items():
        assert cause in found[name]["message"]
    sound, scratched = (
        zarr.open_group(next(Path().glob(f"wsi-out/features/*/{name}.zarr"))) for name in ("sound", "scratched")
    )
    touching = ((sound["coords"][:] + 128 > 720) & (sound["coords"][:] < 960)).all(1)
    assert scratched.attrs["damaged_coords"] == sound["coords"][:][touching].tolist()
    assert np.array_equal(scratched["coords"][:], sound["coords"][:][~touching])
    np.testing.assert_allclose(scratched["features"][:], sound["features"][:][~touching], atol=2e-3)
    assert "9 of" in " ".join(found["scratched"]["warnings"])

    for name in ("ruined", "short", "text", "nowhere"):
        shutil.copy("slides/sound.svs", f"slides/{name}.svs" if name != "nowhere" else "slides/nowhere")
    assert "4 computed, 3 cached, 0 failed" in cli(*command).stderr
    assert "failed" not in {slide["status"] for slide in states().values()}


def test_a_manifest_gives_each_slide_its_own_resolution():
    for name in "ab":
        write_svs(Path(f"cohort/{name}.svs"), tissue_pixels(1024, 1024))
    Path("cohort/list.csv").write_text("Path;MPP\na.svs;0,25\nb.svs;\nlost.svs;\n")
    result = wsi_pipeline.tile("cohort/list.csv")
    assert [(slide.status, slide.tiles) for slide in result.slides] == [("done", 1), ("done", 4), ("failed", None)]


def test_own_regions_choose_the_tiles_and_an_edit_redoes_them():
    write_svs(Path("a.svs"), tissue_pixels(1024, 1024))
    Path("regions").mkdir()
    for box, flag, expected in (
        ((0, 0, 512, 1024), "include", [[0, 0], [0, 512]]),
        ((0, 0, 1024, 512), "include", [[0, 0], [512, 0]]),
        ((0, 0, 1024, 512), "exclude", [[0, 512], [512, 512]]),
    ):
        Path("regions/a.geojson").write_text(
            json.dumps({"type": "Feature", "geometry": shapely.box(*box).__geo_interface__})
        )
        wsi_pipeline.tile("a.svs", out=flag, **{flag: "regions"})
        assert np.load(next(Path(flag).glob("tiles/*/a.npy"))).tolist() == expected


def test_a_thin_biopsy_gives_tiles_and_ink_alone_gives_none():
    pixels = np.full((3072, 4096, 3), 243, np.uint8)
    pixels[390:640, 256:3840] = np.tile(tissue_pixels(1024, 1024)[400:650, 256:768], (1, 7, 1))
    pixels[2048:2560, 512:3584] = (30, 120, 70)
    write_svs(Path("a.svs"), pixels)
    wsi_pipeline.tile("a.svs")
    coords = np.load(next(Path().glob("wsi-out/tiles/*/a.npy")))
    assert len(coords) >= 6 and coords[:, 1].max() < 1024


def test_a_full_disk_stops_the_job_and_leaves_the_cache_sound(finished, tiny):
    command = ["extract", finished / "slides", "--tile-size", 256, *tiny]
    cli("tile", *command[1:4])
    assert "is full" in cli(*command, status=3, **full_disk(20_000)).stderr
    assert {slide["status"] for slide in states().values()} == {"partial"}
    cli(*command)
    assert stores("wsi-out") == stores(finished / "wsi-out")
    assert not list(Path().rglob("*.partial"))
