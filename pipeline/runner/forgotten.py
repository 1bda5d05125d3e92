"""Whom an output folder has forgotten. It keeps salted hashes of their ids, by which they are left out from then on."""

import secrets
import sys
from collections.abc import Iterable
from pathlib import Path

from wsi_pipeline.runner.console import warn
from wsi_pipeline.runner.files import read_record, write_record
from wsi_pipeline.runner.folder import OutputFolder
from wsi_pipeline.runner.records import Record
from wsi_pipeline.runner.stored import Damaged
from wsi_pipeline.stages.cohort.identifiers import bare_name
from wsi_pipeline.stages.common.digests import digest
from wsi_pipeline.stages.common.errors import listing
from wsi_pipeline.stages.slides.remote.redaction import without_secrets

FORGOTTEN_FILE = "forgotten.json"
IN_THEIR_PLACE = "[forgotten]"


class Forgotten(Record):
    """The hashes of the forgotten slides' and patients' ids."""

    salt: str = ""
    slides: frozenset[str] = frozenset()
    patients: frozenset[str] = frozenset()

    def has_slide(self, slide: str) -> bool:
        return bool(self.slides) and digest(self.salt, slide) in self.slides

    def has_patient(self, patient: str) -> bool:
        return bool(self.patients) and digest(self.salt, patient) in self.patients

    def has(self, name: str) -> bool:
        """Tell whether a name from a table or a command line, which may be a file's, is of someone forgotten."""
        return self.has_patient(name) or self.has_slide(name) or self.has_slide(bare_name(Path(name).name))


def read_forgotten(folder: OutputFolder) -> Forgotten:
    path = folder.root / FORGOTTEN_FILE
    record = read_record(path, Forgotten)
    if not record and path.exists():
        raise Damaged(f"{path} is damaged, so forgotten slides could be used. Delete it, and `forget` them again.")
    return record or Forgotten()


def add_forgotten(folder: OutputFolder, slides: Iterable[str], patients: Iterable[str]) -> None:
    before = read_forgotten(folder)
    salt = before.salt or secrets.token_hex(16)
    after = Forgotten(
        salt=salt,
        slides=before.slides | {digest(salt, slide) for slide in slides},
        patients=before.patients | {digest(salt, patient) for patient in patients},
    )
    write_record(folder.root / FORGOTTEN_FILE, after)


def forgotten_among(folder: OutputFolder, slides: Iterable[str]) -> set[str]:
    """Return those of these slides that were forgotten, and say that they are left out."""
    found = sorted(filter(read_forgotten(folder).has_slide, slides))
    if found:
        warn(f"{len(found)} slides were forgotten in this output folder, and are left out: {listing(found)}")
    return set(found)


def command_to_record(folder: OutputFolder) -> list[str]:
    """Return this process's command line, without secrets and without the files of forgotten slides."""
    forgotten = read_forgotten(folder)
    return [IN_THEIR_PLACE if forgotten.has(word) else without_secrets(word) for word in sys.argv]
