"""A bag is a store and a mask: regions choose rows, make no other set, and need no slide."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
from fixtures import tissue_pixels, write_svs
from hypothesis import given, settings
from hypothesis import strategies as st
from shapely import box
from shapely.geometry import mapping
from support import rows, stores, write_bags

import wsi_pipeline
from wsi_pipeline import UsageError
from wsi_pipeline.features.bags import pack_mask, unpack_mask
from wsi_pipeline.features.slide_work import SlideWork

pytestmark = pytest.mark.usefixtures("here", "inline", "uncharted")
QUICK = {"labels": "labels.csv", "target": "label", "folds": 2, "epochs": 1, "aggregator": "abmil"}
LEFT_HALF, LEFT_COLUMN, RIGHT_HALF = box(0, 0, 512, 768), box(0, 0, 256, 768), box(512, 0, 1024, 768)


@pytest.fixture
def encoder(tiny):
    return {"extractor": tiny[1], "weights": tiny[3], "tile_size": 256}


@pytest.fixture
def said(capsys):
    return lambda: " ".join("".join(capsys.readouterr()).split())


@pytest.fixture
def encoded(encoder):
    def extract(slides="slides", **flags):
        before = set(Path().glob("wsi-out/jobs/2*.json"))
        assert not wsi_pipeline.extract(slides, **encoder, **flags).failed
        (job,) = set(Path().glob("wsi-out/jobs/2*.json")) - before
        return json.loads(job.read_text())["slides"].get("encoded", 0)

    return extract


@pytest.fixture
def two_slides():
    for number in range(2):
        write_svs(Path(f"slides/s0{number}.svs"), tissue_pixels(1024, 768, number))


def draw(slide, shape, folder="regions", **properties):
    Path(folder).mkdir(parents=True, exist_ok=True)
    feature = {"type": "Feature", "geometry": mapping(shape), "properties": properties}
    Path(folder, f"{slide}.geojson").write_text(json.dumps(feature))


def columns(slide="s00", **flags):
    """Return the x of the tiles in a slide's bag."""
    return sorted(set(wsi_pipeline.open_features(**flags)[slide].coords[:, 0].tolist()))


def tiled(slide, out, **options):
    result = wsi_pipeline.tile(slide, out=out, tile_size=256, **options)
    assert not result.failed
    (path,) = Path(out).glob("tiles/*/*.npy")
    return np.load(path).tolist()


@given(st.lists(st.booleans(), min_size=1))
@settings(derandomize=True, database=None)
def test_a_packed_mask_unpacks_to_itself(kept):
    assert unpack_mask(pack_mask(np.array(kept))).tolist() == kept


def test_train_excludes_with_no_slide_and_its_run_keeps_the_very_bag(project, encoder):
    before = stores("wsi-out")
    draw("s00", box(0, 300, 1024, 330))
    Path("slides").rename("away")
    (run,) = wsi_pipeline.train(exclude="regions", **QUICK).runs
    trained = (run / "predictions.csv").read_text()
    assert stores("wsi-out") == before and len(list(Path("wsi-out/features").iterdir())) == 1

    with_slides = wsi_pipeline.run("away", exclude="regions", name="again", **QUICK, **encoder)
    assert (with_slides.runs[0] / "predictions.csv").read_text() == trained and stores("wsi-out") == before
    assert with_slides.slides[0].tiles == 8

    shutil.rmtree("regions")
    wsi_pipeline.explain("s00", name="abmil", retention=False)
    attended = [[int(row["x"]), int(row["y"])] for row in rows(run / "attention/s00.csv")]
    assert attended == [corner for corner in before["s00"][1] if corner[1] != 256]
    assert "touched regions marked for exclusion" in (run / "report.html").read_text()
    whole = wsi_pipeline.train(exclude="none", name="whole", **QUICK)
    assert (whole.runs[0] / "predictions.csv").read_text() != trained


def test_predict_embed_and_export_take_the_masked_bag(project):
    draw("s00", LEFT_HALF)
    whole = wsi_pipeline.open_features()["s00"]
    kept = whole.features[whole.coords[:, 0] >= 512]
    (run,) = wsi_pipeline.embed(exclude="regions").runs
    np.testing.assert_allclose(np.load(run / "embeddings.npz")["embeddings"][0], kept.mean(axis=0), atol=1e-3)
    wsi_pipeline.export_features("theirs", "trident", exclude="regions")
    wsi_pipeline.import_features("theirs", "back", out="other")
    np.testing.assert_array_equal(wsi_pipeline.open_features("other")["s00"].features, kept)
    plain, masked = (
        wsi_pipeline.predict(model="wsi-out/runs/deltamil", **flags).predictions["p_dark"]
        for flags in ({}, {"exclude": "regions"})
    )
    assert plain[0] != masked[0] and plain[1:].equals(masked[1:])


def test_a_model_of_outlined_regions_takes_whole_slides_only_when_told(project, tiny):
    for slide in Path("slides").iterdir():
        draw(slide.stem, LEFT_HALF)
    (run,) = wsi_pipeline.train(include="regions", **QUICK).runs
    for slides in ([], ["slides/s00.svs"]):
        with pytest.raises(UsageError, match="trained only on the tiles inside --include regions"):
            wsi_pipeline.predict(slides, model=run)
        outlined, whole = (
            wsi_pipeline.predict(slides, model=run, include=include).predictions["p_dark"][0]
            for include in ("regions", "none")
        )
        assert outlined != whole

    wsi_pipeline.extract("slides", include="regions", extractor=tiny[1], weights=tiny[3], tile_size=256)
    assert wsi_pipeline.predict(model=run).predictions["p_dark"][0] == pytest.approx(outlined)


def test_a_set_keeps_the_regions_that_its_slides_were_last_run_with(two_slides, encoded, said):
    draw("s00", LEFT_HALF)
    assert encoded(exclude="regions") == 24
    assert columns() == [512, 768] and "--exclude none drops it" in said()
    assert len(columns(exclude="none")) == 4

    draw("s00", LEFT_COLUMN)
    assert columns() == [512, 768] and columns(exclude="regions") == [256, 512, 768]
    assert encoded("slides/s00.svs", exclude="regions") == 0 and columns() == [256, 512, 768]
    assert [state.tiles for state in wsi_pipeline.status()] == [9, 12]
    assert encoded() == 0 and len(columns()) == 4


def test_include_encodes_only_its_tiles_and_the_store_grows_on_demand(two_slides, encoded, said):
    draw("s00", LEFT_HALF)
    assert encoded(include="regions") == 6
    assert "s01: --include has no file for it, so it is left out" in said()
    assert list(wsi_pipeline.open_features()) == ["s00"] and "left out: s01" in said()

    draw("s00", LEFT_COLUMN, "within")
    draw("s00", RIGHT_HALF, "beyond")
    assert columns(include="within") == [0] and columns(exclude="within") == [256]
    for other in ("beyond", "none"):
        with pytest.raises(UsageError, match="encodes only the tiles that are missing"):
            columns(include=other)
    assert encoded(include="within") == 0 and columns() == [0]
    assert encoded(include="beyond") == 6 and columns() == [512, 768]
    assert encoded(include="regions") == 0 and columns() == [0, 256]

    assert encoded("slides/s01.svs") == 12
    with pytest.raises(UsageError, match="last run with --include, and 1 without it: s01"):
        columns()
    assert len(columns(include="none")) == len(columns("s01", include="none")) == 4


def test_regions_that_leave_nothing_leave_the_slide_out_and_keep_its_store(two_slides, encoded, said):
    encoded()
    draw("s00", box(0, 0, 1024, 768))
    assert list(wsi_pipeline.open_features(exclude="regions")) == ["s01"] and "leave no tile: s00" in said()
    encoded(exclude="regions")
    assert wsi_pipeline.status()[0].status == "no_tissue" and list(wsi_pipeline.open_features()) == ["s01"]
    assert len(columns(exclude="none")) == 4


def test_no_slide_is_used_whole_because_its_shard_or_its_job_stopped(two_slides, encoded, said, monkeypatch):
    encoded()
    for slide in ("s00", "s01"):
        draw(slide, LEFT_HALF)
    encoded(exclude="regions", shard="0/2")
    assert list(wsi_pipeline.open_features()) == ["s00"] and "before its regions were applied" in said()
    with monkeypatch.context() as killed:
        killed.setattr(SlideWork, "_save_masks", lambda work: None)
        encoded(exclude="regions", shard="1/2")
    assert list(wsi_pipeline.open_features()) == ["s00"]
    encoded(exclude="regions")
    assert columns("s00") == columns("s01") == [512, 768]

    next(Path().glob("wsi-out/features/*/set.json")).unlink()
    with pytest.raises(wsi_pipeline.PipelineError, match="slides and regions are unknown"):
        columns()
    encoded("slides/s00.svs", exclude="regions")
    assert list(wsi_pipeline.open_features()) == ["s00"] and "not in the set's record" in said()


def test_a_bad_region_file_fails_its_slide_or_refuses_the_training(two_slides, encoder):
    wsi_pipeline.extract("slides", **encoder)
    draw("s00", box(4000, 2000, 5000, 3000))
    with pytest.raises(UsageError, match=r"regions to s00.*outside the scanned area"):
        columns(exclude="regions")
    assert list(wsi_pipeline.extract("slides", exclude="regions", **encoder).failed) == ["s00"]
    assert list(wsi_pipeline.open_features()) == ["s01"]


def test_imported_bags_take_regions_only_if_they_have_coordinates():
    draw("s00", box(0, 0, 512, 256))
    bags = write_bags("placed", 2, step=256)
    wsi_pipeline.import_features("placed", "placed")
    np.testing.assert_array_equal(wsi_pipeline.open_features(exclude="regions")["s00"].features, bags["s00"][2:])
    write_bags("bare", 2)
    wsi_pipeline.import_features("bare", "bare")
    with pytest.raises(UsageError, match="no tile coordinates"):
        wsi_pipeline.open_features(features="bare", exclude="regions")


def test_the_contact_sheet_shows_what_regions_leave_out(two_slides):
    draw("s00", LEFT_HALF)
    assert [state.tiles for state in wsi_pipeline.segment("slides", exclude="regions", tile_size=256).slides] == [6, 12]
    (marked,) = Path("wsi-out").glob("tiles/*/*.jpg")
    assert marked.relative_to("wsi-out").as_posix() in Path("wsi-out/contact-sheet.html").read_text()
    from PIL import Image

    left, right = np.array_split(np.asarray(Image.open(marked).convert("L")), 2, axis=1)
    assert left.mean() < 0.7 * right.mean()


def test_imagescope_regions_are_chosen_by_class():
    write_svs(Path("a.svs"), tissue_pixels(1024, 1024))
    layers = ""
    for name, shape in (("Tumour", box(256, 256, 768, 768)), ("Fold", box(512, 512, 768, 768))):
        vertices = "".join(f'<Vertex X="{x}" Y="{y}"/>' for x, y in shape.exterior.coords)
        region = f"<Region><Vertices>{vertices}</Vertices></Region>"
        layers += f'<Annotation Name="{name}"><Regions>{region}</Regions></Annotation>'
    Path("regions").mkdir()
    Path("regions/a.svs.xml").write_text(f"<Annotations>{layers}</Annotations>")
    both = {"include": "regions", "exclude": "regions", "exclude_classes": "Fold"}
    assert tiled("a.svs", "out", include_classes="tumour", **both) == [[256, 256], [512, 256], [256, 512]]
    assert tiled("a.svs", "out", include_classes="Fold", **both) == []


def test_two_files_for_a_slide_are_refused_even_where_it_has_results():
    write_svs(Path("a.svs"), tissue_pixels(512, 512))
    draw("a", box(0, 0, 512, 256))
    tiled("a.svs", "out", include="regions")
    shutil.copy("regions/a.geojson", "regions/a.json")
    with pytest.raises(UsageError, match=r"several files for one slide: a\.geojson, a\.json"):
        tiled("a.svs", "out", include="regions")


def test_trident_and_qupath_agree_on_a_slide_with_bounds():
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
    pixels = tissue_pixels(1024, 1024)
    with tifffile.TiffWriter("a.scn", bigtiff=True) as writer:
        for description in (header, None):
            writer.write(pixels, tile=(256, 256), compression="jpeg", description=description, metadata=None)
    draw("a", box(200, 200, 800, 800), objectType="annotation")
    from_qupath = tiled("a.scn", "qupath", include="regions", slide_mpp=0.5)
    draw("a", box(4200, 2200, 4800, 2800), tissue_id=0)
    assert tiled("a.scn", "trident", include="regions", slide_mpp=0.5) == from_qupath and len(from_qupath) >= 4


def test_black_fill_changes_no_tile():
    pixels = np.pad(tissue_pixels(1024, 1024), ((0, 256), (0, 256), (0, 0)), constant_values=243)
    write_svs(Path("plain.svs"), pixels)
    write_svs(Path("filled.svs"), np.pad(pixels, ((0, 0), (0, 2000), (0, 0))))
    expected = tiled("plain.svs", "plain")
    assert tiled("filled.svs", "filled") == tiled("filled.svs", "kept", remove_artefacts=False) == expected
