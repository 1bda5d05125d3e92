"""Which flags each command takes. A flag is a setting that is marked with `Flag`, and is declared nowhere else."""

from dataclasses import dataclass
from typing import get_origin

from pydantic.fields import FieldInfo

from wsi_pipeline.settings.sections import FIELDS
from wsi_pipeline.stages.common.settings import CommaSeparated, Flag

TRAINING = ("Labels", "Training", "Regions", "Bags", "Review", "Run", "Confidence", "Jobs")
NEW_BAGS = ("Slides", "Features", "Stored features", "Labels", "Regions", "Bags", "Run", "aggregator", "Jobs")
WITHOUT_AN_OUTCOME = (
    "labels", "target", "site_column", "slide_column", "patient_column", "patient_pattern", "where", "exclude_slides",
)  # fmt: skip

COMMAND_FLAGS: dict[str, tuple[str, ...]] = {
    "run": ("Slides", "Features", *TRAINING),
    "segment": ("Slides", "Regions", "Jobs"),
    "tile": ("Slides", "Regions", "Jobs"),
    "extract": ("Slides", "Features", "Regions", "Bags", "Jobs"),
    "train": ("Stored features", "extractor", *TRAINING),
    "compare": ("Comparison", "Stored features", "extractor", *TRAINING),
    "predict": (*NEW_BAGS, "Review", "Confidence"),
    "calibrate": (*NEW_BAGS, "Review", "coverage", "positive", "sensitivity", "specificity", "horizons"),
    "embed": NEW_BAGS,
    "qc": ("Slides", "Features", "Stored features", "Run", "Jobs"),
    "explore": ("Stored features", "extractor", "Regions", "Bags", "Review", "Run", *WITHOUT_AN_OUTCOME),
    "select": ("Stored features", "extractor", "Run"),
    "explain": ("Run", "aggregator"),
    "report": ("Run", "aggregator"),
    "view": ("Run", "aggregator"),
    "status": (),
    "runs": (),
    "import_features": ("slide_mpp",),
    "export_features": ("Stored features", "Regions", "Bags", "slide_mpp"),
    "clean": ("features", "name"),
    "forget": ("labels", "slide_column", "patient_column", "patient_pattern"),
    "doctor": ("Features",),
    "demo": ("Features",),
}
"""For each public function: whole groups of flags, and single flags by name. Every one also takes "General"."""


@dataclass(frozen=True)
class SettingFlag:
    """A setting as a flag. `name` is its keyword in Python, and `setting` its full dotted name."""

    name: str
    setting: str
    mark: Flag
    field: FieldInfo

    @property
    def option(self) -> str:
        return "--" + self.name.replace("_", "-")

    @property
    def repeats(self) -> bool:
        return self.mark.repeats or get_origin(self.field.annotation) is tuple

    @property
    def is_comma_separated(self) -> bool:
        return CommaSeparated in self.field.metadata


FLAGS = [
    SettingFlag(mark.name or setting.rpartition(".")[2], setting, mark, field)
    for setting, field in FIELDS.items()
    for mark in field.metadata
    if isinstance(mark, Flag)
]


def flags_of(command: str) -> list[SettingFlag]:
    """Return the flags of a public function, in the order of its help."""
    entries = (*COMMAND_FLAGS.get(command, ()), "General")
    flags = {flag.name: flag for entry in entries for flag in FLAGS if entry in (flag.mark.group, flag.name)}
    return list(flags.values())


def as_typed(setting: str) -> str:
    """Return how a user gives a setting, for a message: by its flag, or else with `--set`."""
    return next((flag.option for flag in FLAGS if flag.setting == setting), f"--set {setting}")
