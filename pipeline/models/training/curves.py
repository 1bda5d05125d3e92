"""Losses by epoch: a run's history.csv, the copy that grows during training, and the same for TensorBoard."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from wsi_pipeline.models.run_records import PartRecord
from wsi_pipeline.models.training.experiment import Experiment
from wsi_pipeline.runner.console import say, shown
from wsi_pipeline.runner.files import remove, unfinished
from wsi_pipeline.runner.folder import OutputFolder
from wsi_pipeline.stages.aggregate.stopping import Epoch
from wsi_pipeline.stages.common.extras import needs_extra
from wsi_pipeline.stages.common.tables import write_csv
from wsi_pipeline.stages.common.user_code import folder_safe
from wsi_pipeline.stages.evaluate.predictions import Row

HISTORY = "history.csv"
SCORES = [field.name for field in fields(Epoch)]


def history_rows(parts: Sequence[PartRecord]) -> list[Row]:
    """Return a row for each fold and epoch. `kept` marks the epoch whose weights the fold has."""
    return [
        {"fold": part.name, "epoch": number, **asdict(epoch), "kept": int(number == part.best_epoch)}
        for part in parts
        for number, epoch in enumerate(part.history, 1)
    ]


def history_text(parts: Sequence[PartRecord]) -> str:
    """Return history.csv. A model that has no epochs, such as `linear`, has only the header."""
    return write_csv(history_rows(parts)) or ",".join(["fold", "epoch", *SCORES, "kept"]) + "\n"


class LiveCurves:
    """Adds the epochs that workers report to runs/NAME.partial/history.csv. A run itself only ever appears whole."""

    def __init__(self, folder: OutputFolder, experiments: Sequence[Experiment]) -> None:
        self._folder = folder
        self._users: dict[str, list[tuple[Experiment, str]]] = defaultdict(list)
        self._epochs_written: dict[tuple[str, str], int] = {}
        self._begun: set[str] = set()
        for experiment in experiments:
            for model in experiment.trained:
                if not (model.is_shared and self._users[model.model_key]):  # Its first target stands for all.
                    self._users[model.model_key].append((experiment, model.name))

    def add(self, model_key: str, fold: str, history: Sequence[dict[str, Any]]) -> None:
        """Take in all of a fold's epochs so far, and write those that are new."""
        written = self._epochs_written.get((model_key, fold), 0)
        self._epochs_written[model_key, fold] = max(written, len(history))
        for experiment, model in self._users[model_key] if len(history) > written else ():
            rows = [{"fold": fold, "epoch": number, **epoch} for number, epoch in enumerate(history, 1)][written:]
            self._append(experiment.name, [{"model": model} | row for row in rows])
            if experiment.settings.jobs.tensorboard:
                events = _events_folder(self._folder, experiment.name)
                _write_events(events / _curve_name(experiment, model, fold), rows)

    def close(self) -> None:
        """Write no more. A cluster's last reports can arrive after their run is finished."""
        self._users.clear()

    def _append(self, run: str, rows: list[Row]) -> None:
        path = unfinished(self._folder.run(run)) / HISTORY
        text = write_csv(rows)
        is_first = run not in self._begun
        with self._folder.lock("runs"):  # Another job may finish the same run, and remove the folder.
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("w" if is_first else "a", encoding="utf-8") as file:
                file.write(text if is_first else text.partition("\n")[2])
        if is_first:
            self._begun.add(run)
            say(f"Follow the epochs in {shown(path)}")


def finish_curves(folder: OutputFolder, experiment: Experiment, parts: Sequence[PartRecord]) -> None:
    """Remove a finished run's growing history. If asked, give TensorBoard this run's curves and no earlier one's."""
    with folder.lock("runs"):
        live = unfinished(folder.run(experiment.name))
        remove(live / HISTORY)
        with suppress(OSError):
            live.rmdir()
    if experiment.settings.jobs.tensorboard:
        events = _events_folder(folder, experiment.name)
        for part in parts:
            if part.history:
                remove(events / f"fold-{folder_safe(part.name)}")
                _write_events(events / f"fold-{folder_safe(part.name)}", history_rows([part]))


def check_tensorboard() -> None:
    with needs_extra("tensorboard", "--tensorboard"):
        import tensorboard  # noqa: F401


def _events_folder(folder: OutputFolder, run: str) -> Path:
    return folder.root / "tensorboard" / run


def _curve_name(experiment: Experiment, model: str, fold: str) -> Path:
    """The members of `auto` and the trials of a search each get a folder."""
    candidate = model.removeprefix(experiment.name).strip()
    return Path(folder_safe(candidate), f"fold-{folder_safe(fold)}")


def _write_events(path: Path, rows: Sequence[Row]) -> None:
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(path) as writer:
        for row in rows:
            for name in SCORES:
                if row[name] is not None:
                    writer.add_scalar(name, row[name], row["epoch"])
