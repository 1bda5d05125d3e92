"""After any sequence of commands, accidents and edits, a result equals a fresh folder's, or is refused for its cause.

WSI_PIPELINE_SEQUENCES sets the number of sequences, for a long run.
"""

import json
import os
import random
import re
import shutil
import tempfile
from collections import Counter
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import shapely
from fixtures import tissue_pixels, write_svs
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test
from kills import PIPELINE, run_and_kill
from support import rot, rows, write_bag

import wsi_pipeline
from wsi_pipeline.features.identity import identify
from wsi_pipeline.stages.slides.find.finding import SlideFile
from wsi_pipeline.stages.tile.regions.folder import RegionFolder

IDS = [f"s{index}" for index in range(8)]
OPTIONAL = st.sampled_from(IDS[6:])  # The others keep the cohort large enough.
CUTS = {0: (0, 0, 2, 2), 1: (0, 0, 128, 384), 2: (256, 0, 512, 384)}  # The first lies on glass.
HARMS = {"delete": lambda path, _: path.unlink(), "rot": rot}
HARMS["cut short"] = lambda path, at: os.truncate(path, int(at * (path.stat().st_size - 1)))
PARTS = ["tissue/**/*", "tiles/**/*", "checkpoints/**/*", "jobs/[lp]*.json", "features/*/set.json"]
PARTS += 2 * ["features/**/*", "runs/**/*"]
tally = Counter()


def put_slide(folder, slide, version, cut):
    number = IDS.index(slide)
    write_svs(folder / f"slides/{slide}.svs", tissue_pixels(512, 384, 10 * number + version, 0.6 * (number % 2)))
    put_region(folder, slide, cut)


def put_region(folder, slide, cut):
    (folder / "regions").mkdir(exist_ok=True)
    (folder / f"regions/{slide}.geojson").write_text(json.dumps(shapely.box(*CUTS[cut]).__geo_interface__))


def put_bag(folder, slide, version):
    values = np.random.default_rng([IDS.index(slide), version if isinstance(version, int) else 0]).normal(size=(5, 8))
    write_bag(folder / f"bags/{slide}.h5", {"empty": values[:0], "broken": values * np.nan}.get(version, values))


def complaint_about(path):
    """Return the pattern of a refusal that is about this damaged file, whose path is inside the output folder."""
    harm = "(damaged|is gone|no readable)"
    file = re.escape(path.name)
    if store := re.search(r"(s\d)\.(zarr|stores)", path.as_posix()):
        return rf"\b{store[1]}\b.*{harm}|{harm}.*\b{store[1]}\b"
    if path.name == "run.json":
        return rf"{file}.*{harm}|has no run called '{path.parent.name}'"
    return rf"{file}.*{harm}|{harm}.*{file}"


# A job that is killed after a slide or a setting has changed may leave too few slides with current features.
AFTER_A_KILL = "No slide has usable features|too few|has no run called 'abmil'"


class Oracle:
    """Makes each result once, in a folder in which nothing else ever happened."""

    def __init__(self, root, tiny):
        self.root = root
        self.labels = root / "labels.csv"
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
        self.oracle = oracle
        self.home = oracle.folder()
        self.out = self.home / "out"
        self.min_tissue = 0.2
        self.epochs = 1
        self.slides = dict.fromkeys(IDS, (0, 0))  # each one's version and cut
        self.bags = dict.fromkeys(IDS, 0)
        self.imported = {}
        self.given = {slide: set() for slide in IDS}  # the versions that the folder may take for the latest
        self.causes = []  # for each accident so far, the pattern of a refusal that is about it
        self.notes_lost = False
        self.last_set = None
        self.forgotten = set()
        self.fresh = {}  # for each of our runs, the fresh run that it must equal
        for slide in IDS:
            put_slide(self.home, slide, 0, 0)
            put_bag(self.home, slide, 0)

    def teardown(self):
        shutil.rmtree(self.home)

    def attempt(self, command, *arguments, **flags):
        """Return the result, or None if the command refused. It may do so only for an accident that it names."""
        try:
            result = command(*arguments, out=self.out, **flags)
        except wsi_pipeline.PipelineError as error:
            self.assert_fair(str(error))
            result = None
        tally[command.__name__ + " refused" * (result is None)] += 1
        return result

    def assert_fair(self, refusal):
        assert any(re.search(cause, refusal) for cause in self.causes), (refusal, self.causes)

    def flags(self):
        return self.oracle.upstream(self.home, self.min_tissue) | self.oracle.training(self.epochs)

    def remembered(self, by_slide):
        return tuple(sorted(item for item in by_slide.items() if item[0] not in self.forgotten))

    @initialize()
    def begin(self):
        self.run()

    @rule()
    def run(self):
        """Each refusal has found one damaged file, which the next attempt rebuilds."""
        for _ in range(len(self.causes) + 1):
            if result := self.attempt(wsi_pipeline.run, self.home / "slides", **self.flags()):
                break
        self.given |= {slide: {version} for slide, (version, _) in self.slides.items()}
        self.fresh["abmil"] = self.oracle.from_slides(self.remembered(self.slides), self.min_tissue, self.epochs)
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
        self.min_tissue = min_tissue
        self.epochs = epochs

    @rule(seed=st.integers(0, 999), harm=st.sampled_from(list(HARMS)), at=st.floats(0, 1))
    def damage_a_file(self, seed, harm, at):
        rng = random.Random(seed)
        part = rng.choice(PARTS)
        files = sorted(path for path in self.out.glob(part) if path.is_file() and path.stat().st_size)
        if files:
            file = rng.choice(files)
            HARMS[harm](file, at)
            self.causes.append(complaint_about(file.relative_to(self.out)))
            self.notes_lost |= file.name in ("set.json", "latest.json")

    @rule(seed=st.integers(0, 999))
    def kill_a_run(self, seed):
        words = [f"--set={name}={value}" for name, value in (self.flags() | {"out": self.out}).items()]
        try:
            stage = run_and_kill([*PIPELINE, "run", self.home / "slides", *words], self.out, random.Random(seed))
            tally[f"killed in {stage}" if stage else "finished before its kill"] += 1
        except AssertionError as error:
            self.assert_fair(str(error))
        for slide, (version, _) in self.slides.items():
            self.given[slide].add(version)
        self.causes.append(AFTER_A_KILL)
        self.fresh.pop("abmil", None)

    @rule(cut=st.sampled_from([None, *CUTS]))
    def train_on_stored_features(self, cut):
        """With a `cut`, `--exclude` replaces every slide's mask for this training."""
        flags = self.oracle.training(self.epochs) | {"features": self.last_set.name, "name": "stored"}
        if cut is not None:
            elsewhere = self.oracle.folder()
            for slide in IDS:
                put_region(elsewhere, slide, cut)
            flags["exclude"] = elsewhere / "regions"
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
                slides.append((slide, state if cut is None else (state[0], cut)))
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
            bags = tuple((slide, version) for slide, version in self.remembered(self.imported) if version in (0, 1))
            self.fresh["bags"] = self.oracle.from_bags(bags, self.epochs)
            assert_same(result.runs[0], self.fresh["bags"])

    @precondition(lambda self: "abmil" in self.fresh)
    @rule(slide=st.sampled_from(IDS), version=st.integers(1, 3))
    def predict_under_a_training_id(self, slide, version):
        if slide in self.forgotten:
            return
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
        result = self.attempt(wsi_pipeline.explain, slide, name=name)
        if result and result.failed:
            self.assert_fair(result.failed[slide])
        elif result:
            wsi_pipeline.explain(slide, out=fresh.parents[1])
            assert_same(result.runs[0], fresh, f"attention/{slide}.csv")

    @rule(slide=OPTIONAL)
    def forget(self, slide):
        """Its files stay where they are, and so come back with every later command."""
        if self.attempt(wsi_pipeline.forget, slide, yes=True) is not None:
            self.forgotten.add(slide)
            self.fresh = {name: run for name, run in self.fresh.items() if (self.out / "runs" / name).exists()}
            assert not list(self.out.rglob(f"{slide}.*"))
            texts = [path for path in self.out.rglob("*") if path.suffix in (".json", ".csv")]
            assert not [path for path in texts if re.search(rf"\b{slide}\b".encode(), path.read_bytes())]

    @precondition(lambda self: self.causes)
    @rule()
    def clean(self):
        self.attempt(wsi_pipeline.clean, yes=True)


@pytest.mark.usefixtures("inline", "here", "uncharted")
def test_any_sequence_gives_a_fresh_folders_results_or_names_the_cause(tmp_path, tiny):
    oracle, sequences = Oracle(tmp_path, tiny), int(os.environ.get("WSI_PIPELINE_SEQUENCES", 4))
    chosen = {"derandomize": True, "database": None, "deadline": None, "suppress_health_check": list(HealthCheck)}
    size = {"max_examples": sequences, "stateful_step_count": 20, "phases": [Phase.generate]}
    run_state_machine_as_test(lambda: User(oracle), settings=settings(**chosen, **size))
    print(dict(tally))
    assert len(tally) >= 4
