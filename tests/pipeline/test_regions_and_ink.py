"""Regions and the two ink rules, from slide files to tiles, and through an upgrade."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
from fixtures import tissue_pixels, write_small_cohort, write_svs
from shapely import box
from shapely.geometry import mapping
from support import stores

import wsi_pipeline
from wsi_pipeline.features.ink_rule import without_twins
from wsi_pipeline.features.plans import make_plan
from wsi_pipeline.features.roster import read_roster
from wsi_pipeline.features.roster_records import Roster
from wsi_pipeline.features.set_choice import stored_sets
from wsi_pipeline.models.model_records import ModelRecord
from wsi_pipeline.models.saved_model import SavedModel
from wsi_pipeline.runner.folder import OutputFolder
from wsi_pipeline.settings.config import load_settings
from wsi_pipeline.stages.common.errors import UsageError

RELEASED_KEY, NOTICE = "be98d3594cfc", "keeps ink rule 1"
FIRST, SECOND = {"segment.ink_rule": "1"}, {"segment.ink_rule": "2"}

pytestmark = pytest.mark.usefixtures("here", "inline")


@pytest.fixture
def said(capsys):
    return lambda: " ".join("".join(capsys.readouterr()).split())


@pytest.fixture
def encoder(tiny):
    return {"extractor": tiny[1], "weights": tiny[3], "tile_size": 256}


def tiles(slide, out, **options):
    (state,) = wsi_pipeline.tile(slide, out=out, tile_size=256, **options).slides
    return [np.load(path).tolist() for path in Path(out).glob("tiles/*/*.npy")], state.warnings


def draw(name, shape, **properties):
    Path("regions").mkdir(exist_ok=True)
    Path("regions", name).write_text(
        json.dumps({"type": "Feature", "geometry": mapping(shape), "properties": properties})
    )


def as_before_rule_2(path, kind):
    """Rewrite a record as it was stored when no setting or plan named a rule."""
    new = ("ink_rule", "include_classes", "exclude_classes")
    data = json.loads(Path(path).read_text(), object_hook=lambda it: {k: v for k, v in it.items() if k not in new})
    Path(path).write_text(json.dumps(data | {"checksum": kind._checksum(data)}))


def test_imagescope_regions_are_chosen_by_class(said):
    write_svs(Path("a.svs"), tissue_pixels(1024, 1024))
    layers = ""
    for name, shape in (("Tumour", box(256, 256, 768, 768)), ("Fold", box(512, 512, 768, 768))):
        vertices = "".join(f'<Vertex X="{x}" Y="{y}"/>' for x, y in shape.exterior.coords)
        region = f"<Region><Vertices>{vertices}</Vertices></Region>"
        layers += f'<Annotation Name="{name}"><Regions>{region}</Regions></Annotation>'
    Path("regions").mkdir()
    Path("regions/a.svs.xml").write_text(f"<Annotations>{layers}</Annotations>")
    both = {"include": "regions", "exclude": "regions"}
    found, _ = tiles("a.svs", "out", **both, settings={"include_classes": "tumour", "exclude_classes": "Fold"})
    assert found == [[[256, 256], [512, 256], [256, 512]]]
    found, _ = tiles("a.svs", "out", **both, settings={"include_classes": "Fold", "exclude_classes": "Fold"})
    assert sorted(map(len, found)) == [0, 3]


def test_two_files_for_a_slide_are_refused_unless_its_results_are_stored(said):
    write_svs(Path("a.svs"), tissue_pixels(512, 512))
    draw("a.geojson", box(0, 0, 512, 256))
    tiles("a.svs", "out", include="regions")
    draw("a.json", box(0, 0, 256, 256))
    with pytest.raises(UsageError, match=r"several files for a: a\.geojson, a\.json"):
        tiles("a.svs", "fresh", include="regions")
    assert not Path("fresh").exists()
    tiles("a.svs", "out", include="regions")
    assert "The first is used" in (text := said()) and "0 computed, 1 cached" in text


def test_trident_and_qupath_agree_on_a_slide_with_bounds():
    pixels, corner = tissue_pixels(1024, 1024), (4000, 2000)
    views = {0.6: (4_000_000, 4_000_000, 0, 0), 20: (512_000, 512_000, 2_000_000, 1_000_000)}  # nanometres
    images = "".join(
        f'<image><pixels sizeX="1024" sizeY="1024"><dimension sizeX="1024" sizeY="1024" r="0" ifd="{page}"/></pixels>'
        + '<view sizeX="{}" sizeY="{}" offsetX="{}" offsetY="{}"/>'.format(*view)
        + f"<scanSettings><objectiveSettings><objective>{power}</objective></objectiveSettings><illuminationSettings>"
        "<illuminationSource>brightfield</illuminationSource></illuminationSettings></scanSettings></image>"
        for page, (power, view) in enumerate(views.items())
    )
    header = (
        '<?xml version="1.0"?><scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">'
        f'<collection sizeX="4000000" sizeY="4000000">{images}</collection></scn>'
    )
    with tifffile.TiffWriter("a.scn", bigtiff=True) as writer:
        for description in (header, None):
            writer.write(pixels, tile=(256, 256), compression="jpeg", description=description, metadata=None)
    draw("a.geojson", square := box(200, 200, 800, 800), objectType="annotation")
    from_qupath = tiles("a.scn", "qupath", include="regions", slide_mpp=0.5)
    draw("a.geojson", square := box(*np.add(square.bounds, corner * 2)), tissue_id=0)
    assert tiles("a.scn", "trident", include="regions", slide_mpp=0.5) == from_qupath
    assert len(from_qupath[0][0]) >= 4
    draw("a.geojson", square)
    assert "outside the scanned area" in tiles("a.scn", "unknown", exclude="regions", slide_mpp=0.5)[1][-1]


def test_black_fill_changes_no_tile_and_is_not_called_ink():
    pixels = np.pad(tissue_pixels(1024, 1024), ((0, 256), (0, 256), (0, 0)), constant_values=243)
    write_svs(Path("plain.svs"), pixels)
    write_svs(Path("filled.svs"), np.pad(pixels, ((0, 0), (0, 2000), (0, 0))))
    expected = tiles("plain.svs", "plain")
    assert tiles("filled.svs", "filled") == expected
    assert tiles("filled.svs", "kept", settings={"remove_artefacts": False}) == expected


def test_the_first_rule_has_the_released_key():
    first, usual = (make_plan(load_settings([], each, {}), "segment", []).tissue_key for each in (FIRST, {}))
    assert first == RELEASED_KEY != usual


def test_a_folder_keeps_its_rule_until_asked(encoder, said):
    write_small_cohort(Path(), 2, 512, 512)
    (old,) = wsi_pipeline.extract("slides", settings=FIRST, **encoder).features
    as_before_rule_2("wsi-out/jobs/slides.json", Roster)
    before = stores("wsi-out")
    assert NOTICE not in said()

    wsi_pipeline.run("slides", dry_run=True, **encoder)
    assert "0 to compute, 2 cached" in (text := said()) and NOTICE in text
    wsi_pipeline.segment("slides/s00.svs", settings=SECOND, **encoder)  # only a look
    write_svs(Path("slides/later.svs"), tissue_pixels(512, 512, 7))
    for shard in ("0/2", "1/2"):
        assert wsi_pipeline.extract("slides", shard=shard, **encoder).features == [old]
    assert [state.status for state in wsi_pipeline.status()] == ["done"] * 3
    assert before.items() < stores("wsi-out").items()
    assert (
        json.loads(max(Path("wsi-out/jobs").glob("2*"), key=lambda job: job.stat().st_mtime).read_text())["settings"][
            "segment"
        ]["ink_rule"]
        == 1
    )

    shutil.copytree("wsi-out/features", "copied/features")
    said()
    wsi_pipeline.run("slides", out="copied", dry_run=True, **encoder)
    assert "0 to compute, 3 cached" in said()

    (new,) = wsi_pipeline.extract("slides", settings=SECOND, **encoder).features
    assert new != old and "Encoded" not in said()
    assert wsi_pipeline.extract("slides", **encoder).features == [new]
    assert NOTICE not in said()
    folder = OutputFolder(Path("wsi-out"))
    for asked, chosen in (({}, new), (FIRST, old)):
        assert without_twins(folder, read_roster(folder), stored_sets(folder), load_settings([], asked, {})) == [
            chosen.name
        ]


def test_a_model_keeps_its_rule_in_any_folder(encoder, said):
    write_small_cohort(Path(), 6, 512, 512)
    training = {"labels": "labels.csv", "target": "label", "folds": 2, "epochs": 1, "aggregator": "mean"}
    wsi_pipeline.run("slides", out="then", settings=FIRST, **training, **encoder)
    as_before_rule_2("then/runs/mean/model/model.json", ModelRecord)
    assert "ink_rule" not in SavedModel.open(Path("then/runs/mean")).record.features.settings["segment"]
    wsi_pipeline.extract("slides/s00.svs", **encoder)
    said()
    for command in (wsi_pipeline.predict, wsi_pipeline.embed):
        command("slides/s01.svs", model="then/runs/mean")
        assert NOTICE in (text := said()) and "other segmentation settings" not in text
    assert Path("wsi-out/tissue", RELEASED_KEY, "s01.geojson").exists()
    wsi_pipeline.extract("slides/s00.svs", **encoder)
    assert "0 computed, 1 cached" in (text := said()) and NOTICE not in text
    wsi_pipeline.predict("slides/s01.svs", model="then/runs/mean", settings=SECOND)
    assert "other segmentation settings" in said()
