import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import shapely
import zarr
from fixtures import tissue_pixels, write_svs
from support import cli, rows, stores

import wsi_pipeline
from wsi_pipeline.stages.aggregate.networks.settings import AGGREGATORS

MODEL = "wsi-out/runs/deltamil/model"
QUICK = {"labels": "labels.csv", "folds": 2, "epochs": 1}

pytestmark = pytest.mark.usefixtures("inline", "uncharted")


def test_a_model_predicts_raw_slides_with_no_other_flag_and_gives_a_failed_one_a_row(project):
    Path("new").mkdir()
    Path("new/broken.svs").write_bytes(b"no slide")
    write_svs(Path("new/dark.svs"), tissue_pixels(1024, 768, 50, 0.6))
    write_svs(Path("new/pale.svs"), tissue_pixels(1024, 768, 51))
    write_svs(Path("new/other stain.svs"), tissue_pixels(1024, 768, 52, 2.0))
    shutil.copy("slides/s00.svs", "new/seen.svs")
    Path("truth.csv").write_text("slide_id,label\ndark,DARK\npale,pale\nseen,dark\n")
    Path("wsi-pipeline.toml").write_text("tile_size = 64\nlabels = 'labels.csv'\nname = 'deltamil'")
    errors = cli("predict", "new", "--model", MODEL, "--labels", "truth.csv", "--out", "elsewhere", status=1).stderr
    table = {row["slide_id"]: row for row in rows("elsewhere/runs/predict/predictions.csv")}
    assert [table[name]["prediction"] for name in ("dark", "pale", "seen")] == ["dark", "pale", "pale"]
    assert table["broken"]["failure"] and not table["broken"]["prediction"] and not table["dark"]["failure"]
    assert [table[name]["unfamiliar"] for name in ("seen", "other stain")] == ["0", "1"]
    assert float(table["other stain"]["distance"]) > 10 * max(
        float(table[name]["distance"]) for name in ("dark", "pale")
    )
    assert "training cohort, and count towards no score: seen" in errors
    assert json.loads(Path("elsewhere/runs/predict/metrics.json").read_text())["metrics"]["accuracy"]["mean"] == 1
    (trained_on,), (predicted_on,) = os.listdir("wsi-out/features"), os.listdir("elsewhere/features")
    assert predicted_on.startswith(trained_on)
    assert wsi_pipeline.run("new", model=MODEL, labels="truth.csv", out="elsewhere").counts["predictions"] == (0, 4, 0)


def test_a_model_takes_no_resolution_and_no_path_to_new_slides(project, training_flags, tiny):
    cli("run", "slides", *training_flags, "--slide-mpp", "0.5", "--aggregator", "mean", "--out", "forced")
    shutil.copytree("forced/runs/mean/model", "sent")
    assert tiny[3] not in Path("sent/model.json").read_text() and "--weights" in Path("sent/README.md").read_text()
    write_svs(Path("new/fine.svs"), tissue_pixels(1024, 1024, 50), "|AppMag = 40|MPP = 0.25")
    wsi_pipeline.predict("new", model="sent", weights=tiny[3], out="there")
    assert [json.loads(path.read_text())["slide_mpp"] for path in Path("there").glob("tiles/*/fine.json")] == [0.25]


def test_a_model_refuses_other_features_of_the_same_width(project):
    for flags in ({"extractor": "resnet50"}, {"tile_size": 512}, {"read": "fast"}):
        with pytest.raises(wsi_pipeline.UsageError, match="trained on other features"):
            wsi_pipeline.predict("slides", model=MODEL, **flags)
    wsi_pipeline.export_features("exported", "trident")
    wsi_pipeline.import_features("exported", "theirs")
    with pytest.raises(wsi_pipeline.UsageError, match="trained on other features"):
        wsi_pipeline.predict(model=MODEL, features="theirs")
    with pytest.raises(wsi_pipeline.UsageError, match="Several feature sets"):
        wsi_pipeline.train(target="label", **QUICK)


def test_a_damaged_model_is_refused(project):
    os.truncate(f"{MODEL}/fold-1.safetensors", 1000)
    assert "fold-1.safetensors is missing or damaged" in cli("predict", "--model", MODEL, status=2).stderr


@pytest.mark.parametrize("tool", ["clam", "trident", "stamp"])
def test_our_features_survive_a_trip_through_another_tools_files(project, tool):
    wsi_pipeline.export_features("exported", tool)
    wsi_pipeline.import_features("exported", "back", out="other", slide_mpp=0.5)
    assert stores("other") == stores("wsi-out")


def test_export_repeats_itself_but_never_writes_over_other_features(project):
    for _ in range(2):
        assert not wsi_pipeline.export_features("exported", "stamp").failed
    Path("theirs/pt_files").mkdir(parents=True)
    Path("theirs/pt_files/s03.pt").write_text("years of work")
    with pytest.raises(wsi_pipeline.UsageError, match=r"s03\.pt"):
        wsi_pipeline.export_features("theirs", "clam")
    assert Path("theirs/pt_files/s03.pt").read_text() == "years of work"


def test_every_aggregator_trains_saves_reloads_and_explains(project):
    from wsi_pipeline.models.runs import open_run
    from wsi_pipeline.reports.maps.run_models import RunModels
    from wsi_pipeline.runner.folder import OutputFolder
    from wsi_pipeline.stages.explain.attention import attend

    # Four slides keep the largest networks quick.
    Path("few.csv").write_text("\n".join(Path("labels.csv").read_text().splitlines()[:5]))
    result = wsi_pipeline.compare(aggregators="all", target="label", name="all", **QUICK | {"labels": "few.csv"})
    table = rows(result.runs[0] / "comparison.csv")
    assert [row["model"] for row in table if row["metric"] == "auc"] == list(AGGREGATORS)
    folds = {tuple(row["fold"] for row in rows(run / "predictions.csv")) for run in result.runs[1:]}
    assert len(folds) == 1
    for name in AGGREGATORS:
        run = open_run(OutputFolder(result.out), f"all-{name}")
        models = RunModels(run, "cpu")
        part = run.predictions.parts[1]
        attended = attend(models.of(part), models.load_bag(part.samples[0]))
        np.testing.assert_allclose(attended.output, part.output[0], atol=1e-6)
        assert attended.weights.sum() == pytest.approx(1, abs=1e-5)


def test_compare_reuses_trained_folds_and_draws_models_side_by_side(project, training_flags):
    done = cli("compare", "--aggregators", "deltamil,mean", *training_flags[:8])
    assert "6 computed, 3 cached" in done.stderr and "minus deltamil" in done.stdout
    assert 'id="comparison"' in Path("wsi-out/runs/mean/report.html").read_text()
    wsi_pipeline.explain("s01", name="compare", retention=True)
    assert Path("wsi-out/runs/compare/attention/s01.png").exists()
    assert {row["model"] for row in rows("wsi-out/runs/compare/retention.csv")} == {"deltamil", "mean", "linear"}


def test_the_methods_state_each_models_own_settings(project):
    Path("variants.toml").write_text(
        """
        [compare.variants]
        slow = { aggregator = "mean", learning_rate = 0.00002 }
        undropped = { aggregator = "mean", dropout = 0 }
        """
    )
    result = wsi_pipeline.compare(aggregators="mean", config="variants.toml", target="label", seeds="0,1", **QUICK)
    methods = (result.runs[0] / "report.html").read_text()
    trained = "trained on class-weighted cross-entropy with AdamW"
    assert f"by mean, undropped (mean, dropout = 0.0), {trained} (learning rate 0.001," in methods
    assert f"by slow (mean), {trained} (learning rate 2e-05," in methods
    assert "repeated with 2 seeds" in methods
    assert "by mean (dropout = 0.0)," in Path("wsi-out/runs/undropped-seed1/report.html").read_text()


def test_survival_joins_a_patients_slides(project):
    lines = [
        f"s{index:02},p{index % 8},{50 - 30 * (index % 2) + index % 8},{'Alive' if index % 8 == 2 else 'Dead'}"
        for index in range(12)
    ]
    Path("outcomes.csv").write_text("\n".join(["slide_id,case_id,months,status", *lines]))
    errors = cli(
        "train",
        "--labels",
        "outcomes.csv",
        "--time",
        "months",
        "--event",
        "status",
        "--folds",
        2,
        "--epochs",
        6,
        "--name",
        "s",
    ).stderr
    table = rows("wsi-out/runs/s/predictions.csv")
    assert "7 events" in errors and list(table[0]) == ["case_id", "fold", "time", "event", "risk", "risk_group"]
    assert len(table) == 8
    curve = [float(row["survival"]) for row in rows("wsi-out/runs/s/survival_curves.csv") if row["case_id"] == "p1"]
    assert curve[0] == 1 > curve[-1] and curve == sorted(curve, reverse=True)

    wsi_pipeline.explain("p1", name="s")
    weights = [
        float(row["attention"]) for name in ("s01", "s09") for row in rows(f"wsi-out/runs/s/attention/{name}.csv")
    ]
    assert sum(weights) == pytest.approx(1, abs=1e-5)
    Path("patients.csv").write_text("\n".join(["slide_id,case_id", *(line.rsplit(",", 2)[0] for line in lines)]))
    result = wsi_pipeline.predict(model="wsi-out/runs/s", labels="patients.csv")
    assert [row["case_id"] for row in rows(result.runs[0] / "predictions.csv")] == [f"p{index}" for index in range(8)]


def test_regression_with_sites(project, capsys):
    lines = [f"s{index:02},p{index},{100 + 10 * (index % 2) + index / 10},H{index // 3}" for index in range(11)]
    Path("values.csv").write_text("\n".join(["slide_id,case_id,size,hospital", *lines, "lost,p99,1,H0"]))
    result = wsi_pipeline.train(
        labels="values.csv", target="size", task="regression", site_column="hospital", folds=2, aggregator="abmil"
    )
    assert result.metrics["mae"]["mean"] < 3
    assert len({(row["site"], row["fold"]) for row in rows(result.runs[0] / "predictions.csv")}) == 4
    assert list(json.loads((result.runs[0] / "metrics.json").read_text())["sites"]) == ["H0", "H1", "H2", "H3"]
    errors = capsys.readouterr().err
    assert "1 labelled but with no features: lost" in errors and "1 with features but no label: s11" in errors


def test_a_table_as_a_spreadsheet_saves_it_gives_the_clean_tables_predictions(project):
    clean = [f"s{index:02},p{index},{10.5 + index},{index % 3 > 0:d}" for index in range(12)]
    Path("clean.csv").write_text("\n".join(["slide_id,case_id,months,event", *clean]))
    messy = [line.replace(",", ";").replace(".", ",").replace(";", ".svs;", 1) for line in reversed(clean)]
    Path("messy.csv").write_text(
        "\r\n".join(["\ufeffCohort of 2026;;;", ";;;", "Slide_ID;CASE_ID;Months;Event", *messy, ""])
    )
    flags = {"time": "months", "event": "event", "folds": 2, "epochs": 2, "aggregator": "mean"}
    first = (wsi_pipeline.train(labels="clean.csv", **flags).runs[0] / "predictions.csv").read_text()
    shutil.rmtree("wsi-out/runs")
    assert (wsi_pipeline.train(labels="messy.csv", **flags).runs[0] / "predictions.csv").read_text() == first


def test_explain_writes_every_file_with_or_without_the_slide(project):
    wsi_pipeline.segment("slides")  # The copy's slides are the ones to find.
    Path("slides/s03.svs").unlink()
    Path("marks").mkdir()
    Path("marks/s01.geojson").write_text(
        json.dumps({"type": "Feature", "geometry": shapely.box(0, 0, 1024, 768).__geo_interface__})
    )
    cli("explain", "s01", "s03.svs", "--annotations", "marks", "--retention")
    run = Path("wsi-out/runs/deltamil")
    assert sorted(os.listdir(run / "attention")) == [
        f"{name}.{kind}" for name in ("s01", "s03") for kind in ("csv", "geojson", "png")
    ]
    assert os.listdir(run / "top-tiles") == ["s01"]
    assert ["<img" in (run / f"cases/{name}.html").read_text() for name in ("s01", "s03")] == [True, False]
    table, coords = (
        rows(run / "attention/s01.csv"),
        zarr.open_group(next(Path().glob("wsi-out/features/*/s01.zarr")))["coords"][:],
    )
    assert [[int(row["x"]), int(row["y"])] for row in table] == coords.tolist()
    top = max(table, key=lambda row: float(row["attention"]))
    assert (run / f"top-tiles/s01/1_x{top['x']}_y{top['y']}.jpg").exists()
    assert float(rows(run / "annotations.csv")[0]["mean_percentile"]) == pytest.approx(50)
    assert {row["auc"] for row in rows(run / "retention.csv") if row["share"] == "1.0"} == {"1.0"}
    assert "Does attention matter" in (run / "report.html").read_text()
    assert "nobody" in cli("explain", "nobody", status=2).stderr


@pytest.mark.parametrize("mpp", [0.5, 0.25, 0.346])
def test_tiles_lie_on_the_tissue_in_both_backdrops(tmp_path, tiny, mpp):
    from wsi_pipeline.features.records import ExtractedStore
    from wsi_pipeline.reports.maps.slide_pictures import SlidePictures
    from wsi_pipeline.runner.folder import OutputFolder

    side = round(256 / mpp)
    pixels = np.full((3 * side + 37, 5 * side + 53, 3), 243, np.uint8)
    pixels[2 * side : 3 * side, 3 * side : 5 * side] = np.tile(
        tissue_pixels(2048, 2048)[512:, 512:][:side, :side], (1, 2, 1)
    )
    slide = write_svs(tmp_path / "a.svs", pixels, f"|MPP = {mpp}")
    result = wsi_pipeline.extract(slide, out=tmp_path, extractor=tiny[1], weights=tiny[3])
    group = zarr.open_group(result.features[0] / "a.zarr")
    assert group["coords"][:].tolist() == [[3 * side, 2 * side], [4 * side, 2 * side]]
    for file in (slide, None):
        backdrop = SlidePictures(OutputFolder(tmp_path), "a", ExtractedStore(**group.attrs), file).backdrop
        stained = np.argwhere(backdrop.pixels.min(2) < 180)[:, ::-1] * backdrop.extent[2] / backdrop.pixels.shape[1]
        np.testing.assert_allclose([stained.min(0), stained.max(0)], np.array([[3, 2], [5, 3]]) * side, atol=side / 8)
