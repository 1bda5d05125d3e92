"""From format 2 to format 3: bags that were imported from STAMP 1 at a guessed scale, and perhaps transposed.

Their features and their grid are sound, so they still train and predict. Only their place on the slide is withdrawn.
"""

from pathlib import Path

from wsi_pipeline.upgrade.old_records import Json

WARNING = (
    "An earlier release guessed the tile size and the axes of these STAMP 1 features, so they are not laid over the "
    "slides. Training is unaffected. Import them again, with --tile-microns if no info.json lies beside them."
)


def forget_guessed_scale(store: Json, path: Path) -> Json:
    """Return a store's record with no resolution, if its file stated no tile size."""
    foreign = store.get("foreign")
    if not foreign or foreign["source"] != "stamp":
        return store
    attributes = foreign["extra"].get("attributes", {})
    if not store["has_coords"] or attributes.keys() & {"tile_size_um", "tile_size"}:
        return store
    return store | {
        "identity": store["identity"] | {"mpp": None},
        "slide_mpp": None,
        "warnings": [WARNING],
        "foreign": foreign | {"extra": {"attributes": attributes}},
    }
