"""The slides that the folder has been given, where each was last seen, and their jobs' plans, the latest last."""

from dataclasses import asdict
from pathlib import Path

from wsi_pipeline.console import warn
from wsi_pipeline.files import Record, read_record, write_record
from wsi_pipeline.folder import OutputFolder
from wsi_pipeline.slidework.identity import KnownSlide
from wsi_pipeline.slidework.plan import Plan
from wsi_pipeline.slidework.sources import SlideFile
from wsi_pipeline.stages.errors import listing


def read_roster(folder: OutputFolder) -> Record:
    return read_record(folder.jobs / "slides.json") or {"plans": [], "slides": {}}


def enrol(folder: OutputFolder, given: list[SlideFile], known: list[KnownSlide], plan: Plan) -> None:
    """Note all of the slides that a job was given, and the identity of those that are its share."""
    with folder.lock("jobs"):
        roster = read_roster(folder)
        entries, displaced = roster["slides"], []
        plans = [earlier for earlier in roster["plans"] if Plan.restore(earlier).key != plan.key] + [asdict(plan)]
        for slide in given:
            entry = entries.setdefault(slide.id, {"path": str(slide.path), "fingerprint": "", "plans": {}})
            entry["plans"].setdefault(plan.key, "")
        # A file that cannot be read today says nothing about whether its features are stale.
        for found in (slide for slide in known if not slide.problem):
            entry = entries[found.id]
            if entry["fingerprint"] not in ("", found.fingerprint):
                if entry["path"] != str(found.path) and Path(entry["path"]).exists():
                    displaced.append(found.id)
                entry["plans"] = dict.fromkeys(entry["plans"], "")
            entry.update(path=str(found.path), fingerprint=found.fingerprint)
            entry["plans"][plan.key] = found.source
        write_record(folder.jobs / "slides.json", {"plans": plans, "slides": entries}, indent=None)
    if displaced:
        warn(
            f"Other files had these ids before, and their results are now replaced: {listing(displaced)}. "
            "Use a separate --out for a cohort whose names repeat another's."
        )
