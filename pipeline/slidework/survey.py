"""The state of all the slides that a folder has been given."""

from wsi_pipeline.folder import OutputFolder
from wsi_pipeline.slidework.plan import Plan
from wsi_pipeline.slidework.roster import read_roster
from wsi_pipeline.slidework.state import SlideState, StoredSlide
from wsi_pipeline.stores import sound_attributes


def planned_slides(folder: OutputFolder, feature_set: str | None = None) -> list[StoredSlide]:
    """Return the slides given under the latest job's plan, or under the latest plan that makes a feature set."""
    roster = read_roster(folder)
    plans = [Plan.restore(plan) for plan in roster["plans"] if feature_set in (None, *plan["feature_sets"])]
    if not plans:
        return []
    key = plans[-1].key
    return [
        StoredSlide(folder, plans[-1], slide, entry["plans"][key])
        for slide, entry in sorted(roster["slides"].items())
        if key in entry["plans"]
    ]


def folder_states(folder: OutputFolder) -> list[SlideState]:
    """Return each slide's state on the way to features. A folder that was only imported into lists its stores."""
    if slides := planned_slides(folder):
        return [slide.state_with_failure("extract") for slide in slides]
    states = {}
    for path in sorted(folder.root.glob("features/*/*.zarr")):
        attributes, slide = sound_attributes(path), path.name.removesuffix(".zarr")
        if not attributes:
            states[slide] = SlideState(slide, "failed", message=f"its store in {path.parent.name} is damaged")
        else:
            states.setdefault(slide, SlideState(slide, "done", attributes["tiles"]))
    return list(states.values())
