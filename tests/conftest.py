import os
import shutil
from pathlib import Path

import pytest
from filelock import FileLock
from fixtures import tiny_encoder_flags, write_small_cohort
from support import FORKS, InlineEngine, cli

from wsi_pipeline.runner.workers.choice import Engines
from wsi_pipeline.stages.extract.encoders.catalogue import find_encoder
from wsi_pipeline.stages.extract.encoders.weights import locate_weights


@pytest.fixture(scope="session", autouse=True)
def forked_children():
    """Workers and slide readers are real processes, forked from a server that has the libraries loaded."""
    with FORKS.starting_children():
        yield


@pytest.fixture(scope="session")
def data():
    """The folder of real slides, overviews and tables."""
    folder = os.environ.get("WSI_PIPELINE_DATA")
    if not folder:
        pytest.skip("set WSI_PIPELINE_DATA to the folder of real test data")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def once(tmp_path_factory, worker_id):
    """Build a named folder once for all of pytest's processes."""
    base = tmp_path_factory.getbasetemp()
    base = base if worker_id == "master" else base.parent

    def build(name, fill):
        with FileLock(base / f"{name}.lock"):
            if not (base / f"{name}.done").exists():
                (base / name).mkdir(exist_ok=True)
                fill(base / name)
                (base / f"{name}.done").touch()
        return base / name

    return build


@pytest.fixture(scope="session")
def tiny(once):
    """The flags of a very small encoder, for tests of everything but the features' meaning."""
    folder = once("tiny", lambda folder: (folder / "flags").write_text("\n".join(tiny_encoder_flags(folder))))
    return (folder / "flags").read_text().splitlines()


@pytest.fixture(scope="session")
def tiny_weights(tiny):
    return locate_weights(find_encoder(tiny[1]), Path(tiny[3]))


@pytest.fixture(scope="session")
def training_flags(tiny):
    return ["--labels", "labels.csv", "--target", "label", "--folds", "3", "--epochs", "8", "--tile-size", "256", *tiny]


@pytest.fixture(scope="session")
def finished(once, training_flags):
    """Twelve small slides, taken all the way to a trained model in wsi-out/. Not to be changed."""

    def fill(folder):
        write_small_cohort(folder, 12)
        cli("run", "slides", *training_flags, cwd=folder)

    return once("finished", fill)


@pytest.fixture
def project(finished, tmp_path, monkeypatch):
    """A copy of `finished` as the current folder. Copying also moves the slides and the output folder."""
    shutil.copytree(finished, tmp_path / "project")
    monkeypatch.chdir(tmp_path / "project")
    return tmp_path / "project"


@pytest.fixture
def inline(monkeypatch):
    """Run tasks in this process, which has torch loaded, for tests to which a worker process would add nothing."""
    monkeypatch.setattr(Engines, "started", lambda _: InlineEngine())


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def uncharted(monkeypatch):
    """Leave the charts out of this process's reports. They take longer than a small training."""
    sections = ("estimates", "charts", "learning", "maps")
    monkeypatch.setattr("wsi_pipeline.reports.pages.report.run_charts", lambda run: {name: [] for name in sections})
