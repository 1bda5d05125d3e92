"""After any sequence of commands, accidents and edits, a result equals a fresh folder's, or is refused with a reason.

WSI_PIPELINE_SEQUENCES sets the number of sequences, for a long run.
"""

import json
import os
import random
import shutil
import tempfile
from collections import Counter
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import shapely
from faults import run_and_kill
from fixtures import tissue_pixels, write_svs
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test
from measuring import PIPELINE
from support import rot, rows, write_bag

import wsi_pipeline
from wsi_pipeline.features.identity import identify
from wsi_pipeline.stages.slides.find.finding import SlideFile
from wsi_pipeline.stages.tile.regions.folder import RegionFolder

IDS = [f"s{index}" for index in range(8)]
OPTIONAL = st.sampled_from(IDS[6:])  # The others keep the cohort large enough.
CUTS = {0: (-9, -9, -1, -1), 1: (0, 0, 128, 384), 2: (256, 0, 512, 384)}
HARMS = {"delete": lambda path, _: path.unlink(), "rot": rot}
HARMS["cut short"] = lambda path, at: os.truncate(path, int(at * (path.stat().st_size - 1)))
tally = Counter()


def put_slide(folder, slide, version, cut):
    number = IDS.index(slide)
    write_svs(folder / f"slides/{slide}.svs", tissue_pixels(512, 384, 10 * number + version, 0.6 * (number % 2)))
    (folder / "regions").mkdir(exist_ok=True)
    (folder / f"regions/{slide}.geojson").write_text(json.dumps(shapely.box(*CUTS[cut]).__geo_interface__))


def put_bag(folder, slide, version):
    values = np.random.default_rng([IDS.index(slide), version if isinstance(version, int) else 0]).normal(size=(5, 8))
    write_bag(folder / f"bags/{slide}.h5", {"empty": values[:0], "broken": values * np.nan}.get(version, values))


class Oracle:
    """Makes each result once, in a folder in which nothing else ever happened."""

    def __init__(self, root, tiny):
        self.root, self.labels = root, root / "labels.csv"
        self.labels.write_text("\n".join(["slide_id,case_id,label", *(f"{s},p{s},{i % 2}" for i, s in enumerate(IDS))]))
        # With one tile a batch, features are equal to the last bit whichever tiles are encoded together.
        self.encoder = {"extractor": tiny[1], "weights": tiny[3], "tile_size": 128, "batch_size": 1}
        self.source, self.from_slides, self.from_bags = map(cache, (self._source, self._from_slides, self._from_bags))

    def folder(self):
        return Path(tempfile.mkdtemp(dir=self.root))

    def training(self, epochs):
        return {"labels": self.labels, "target": "label", "folds": 2, "aggregator": "abmil", "epochs": epochs}

    def upstream(self, folder, min_tissue):
        return {"exclude": folder / "regions", "min_tissue": min_tissue, **self.encoder}

    def _source(self, slide, version, cut):
        put_slide(folder := self.folder(), slide, version, cut)
        file = SlideFile(slide, folder / f"slides/{slide}.svs")
        return identify(file).source, RegionFolder.open(folder / "regions", [slide]).key(slide)

    def _from_slides(self, slides, min_tissue, epochs):
        folder = self.folder()
        for slide, (version, cut) in slides:
            put_slide(folder, slide, version, cut)
        flags = self.upstream(folder, min_tissue) | self.training(epochs)
        return wsi_pipeline.run(folder / "slides", out=folder / "out", **flags).runs[0]

    def _from_bags(self, bags, epochs):
        folder = self.folder()
        for slide, version in bags:
            put_bag(folder, slide, version)
        wsi_pipeline.import_features(folder / "bags", "f", out=folder / "out")
        return wsi_pipeline.train(out=folder / "out", **self.training(epochs)).runs[0]


def assert_same(run, fresh, *names):
    for name in names or ("predictions.csv", "metrics.json", "model/fold-0.safetensors", "model/fold-1.safetensors"):
        assert (run / name).read_bytes() == (fresh / name).read_bytes(), name


class User(RuleBasedStateMachine):
    def __init__(self, oracle):
        super().__init__()
        self.oracle, self.home = oracle, oracle.folder()
        self.out, self.min_tissue, self.epochs = self.home / "out", 0.2, 1
        self.slides, self.bags, self.imported = dict.fromkeys(IDS, (0, 0)), dict.fromkeys(IDS, 0), {}
        self.given = {slide: set() for slide in IDS}  # the versions that the folder may take for the latest
        self.harms, self.notes_lost, self.last_set, self.fresh = 0, False, None, {}
        for slide in IDS:
            put_slide(self.home, slide, 0, 0)
            put_bag(self.home, slide, 0)

    def teardown(self):
        shutil.rmtree(self.home)

    def attempt(self, command, *arguments, **flags):
        """Return the result, or None if the command refused. Only an accident gives it cause to."""
        try:
            result = command(*arguments, out=self.out, **flags)
        except wsi_pipeline.PipelineError as error:
            assert self.harms and len(str(error)) > 30, error
            result = None
        tally[command.__name__ + " refused" * (result is None)] += 1
        return result

    def flags(self):
        return self.oracle.upstream(self.home, self.min_tissue) | self.oracle.training(self.epochs)

    @initialize()
    def begin(self):
        self.run()

    @rule()
    def run(self):
        """Each refusal has found one damaged file, which the next attempt rebuilds."""
        attempts = (self.attempt(wsi_pipeline.run, self.home / "slides", **self.flags()) for _ in range(self.harms + 1))
        result = next(filter(None, attempts))
        self.given |= {slide: {version} for slide, (version, _) in self.slides.items()}
        self.fresh["abmil"] = self.oracle.from_slides(tuple(sorted(self.slides.items())), self.min_tissue, self.epochs)
        self.last_set = result.features[0]
        assert not result.failed
        assert_same(result.runs[0], self.fresh["abmil"])

    @rule(slide=st.sampled_from(IDS), version=st.integers(0, 1), cut=st.sampled_from(list(CUTS)))
    def replace_a_slide_or_its_region(self, slide, version, cut):
        put_slide(self.home, slide, version, cut)
        self.slides[slide] = version, cut

    @rule(slide=OPTIONAL)
    def remove_a_slide(self, slide):
        (self.home / f"slides/{slide}.svs").unlink(missing_ok=True)
        self.slides.pop(slide, None)

    @rule(min_tissue=st.sampled_from([0.2, 0.6]), epochs=st.integers(1, 2))
    def change_a_setting(self, min_tissue, epochs):
        self.min_tissue, self.epochs = min_tissue, epochs

    @rule(seed=st.integers(0, 999), harm=st.sampled_from(list(HARMS)), at=st.floats(0, 1))
    def damage_a_file(self, seed, harm, at):
        rng = random.Random(seed)
        part = rng.choice(
            ["tissue", "tiles", "features", "features", "runs", "runs", "jobs/latest.json", "checkpoints"]
        )
        if found := sorted(
            p for p in (self.out / part, *self.out.glob(f"{part}/**/*")) if p.is_file() and p.stat().st_size
        ):
            HARMS[harm](rng.choice(found), at)
            self.harms, self.notes_lost = self.harms + 1, self.notes_lost or part.startswith("jobs")

    @rule(seed=st.integers(0, 999))
    def kill_a_run(self, seed):
        words = [f"--set={name}={value}" for name, value in (self.flags() | {"out": self.out}).items()]
        try:
            stage = run_and_kill([*PIPELINE, "run", self.home / "slides", *words], self.out, random.Random(seed))
            tally[f"killed in {stage}" if stage else "finished before its kill"] += 1
        except AssertionError as error:
            assert self.harms and "damaged" in str(error), error
        for slide, (version, _) in self.slides.items():
            self.given[slide].add(version)
        self.harms += 1
        self.fresh.pop("abmil", None)

    @rule()
    def train_on_stored_features(self):
        flags = self.oracle.training(self.epochs) | {"features": self.last_set.name, "name": "stored"}
        self.fresh.pop("stored", None)
        if result := self.attempt(wsi_pipeline.train, **flags):
            slides = []
            for row in rows(result.runs[0] / "predictions.csv"):
                slide = row["slide_id"]
                store = json.loads((self.last_set / f"{slide}.zarr/zarr.json").read_text())["attributes"]
                regions = json.loads((self.last_set / "set.json").read_text())["slides"][slide]["regions"]
                used = store["source"], regions["exclude"]
                (state,) = [(v, c) for v in (0, 1) for c in CUTS if self.oracle.source(slide, v, c) == used]
                assert state[0] in self.given[slide] or self.notes_lost
                slides.append((slide, state))
            self.fresh["stored"] = self.oracle.from_slides(
                tuple(slides), store["settings"]["tile"]["min_tissue"], self.epochs
            )
            assert_same(result.runs[0], self.fresh["stored"])

    @rule(slide=OPTIONAL, version=st.sampled_from([0, 1, "empty", "broken", "removed"]))
    def import_and_train(self, slide, version):
        put_bag(self.home, slide, version)
        self.bags[slide] = version
        if version == "removed":
            (self.home / f"bags/{slide}.h5").unlink()
        wsi_pipeline.import_features(self.home / "bags", "f", out=self.out)
        self.imported |= {slide: version for slide, version in self.bags.items() if version != "removed"}
        self.fresh.pop("bags", None)
        if result := self.attempt(wsi_pipeline.train, features="f", name="bags", **self.oracle.training(self.epochs)):
            bags = tuple((slide, version) for slide, version in sorted(self.imported.items()) if version in (0, 1))
            self.fresh["bags"] = self.oracle.from_bags(bags, self.epochs)
            assert_same(result.runs[0], self.fresh["bags"])

    @precondition(lambda self: "abmil" in self.fresh)
    @rule(slide=st.sampled_from(IDS), version=st.integers(1, 3))
    def predict_under_a_training_id(self, slide, version):
        put_slide(new := self.oracle.folder(), slide, version, 0)
        before = {path: path.read_bytes() for path in self.last_set.rglob("*") if path.is_file()}
        flags = {"batch_size": 1, "slides": new / "slides"}
        if result := self.attempt(wsi_pipeline.predict, model=self.out / "runs/abmil", **flags):
            fresh = wsi_pipeline.predict(model=self.fresh["abmil"], out=new / "out", **flags)
            assert_same(result.runs[0], fresh.runs[0], "predictions.csv")
        assert before == {path: path.read_bytes() for path in self.last_set.rglob("*") if path.is_file()}

    @precondition(lambda self: self.fresh)
    @rule(seed=st.integers(0, 999))
    def explain(self, seed):
        name, fresh = random.Random(seed).choice(sorted(self.fresh.items()))
        slide = rows(fresh / "predictions.csv")[seed % 2]["slide_id"]
        if (result := self.attempt(wsi_pipeline.explain, slide, name=name)) and not (result.failed and self.harms):
            wsi_pipeline.explain(slide, out=fresh.parents[1])
            assert_same(result.runs[0], fresh, f"attention/{slide}.csv")

    @precondition(lambda self: self.harms)
    @rule()
    def clean(self):
        self.attempt(wsi_pipeline.clean, yes=True)


@pytest.mark.usefixtures("inline", "here", "uncharted")
def test_any_sequence_gives_a_fresh_folders_results_or_a_reason(tmp_path, tiny):
    oracle, sequences = Oracle(tmp_path, tiny), int(os.environ.get("WSI_PIPELINE_SEQUENCES", 4))
    chosen = {"derandomize": True, "database": None, "deadline": None, "suppress_health_check": list(HealthCheck)}
    size = {"max_examples": sequences, "stateful_step_count": 20, "phases": [Phase.generate]}
    run_state_machine_as_test(lambda: User(oracle), settings=settings(**chosen, **size))
    print(dict(tally))
    assert len(tally) >= 4
