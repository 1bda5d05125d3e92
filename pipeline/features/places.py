"""Where a slide's results lie."""

from pathlib import Path

from wsi_pipeline.runner.stored import Place

EARLIER = ".earlier"


def slide_place(folder: Path, slide: str) -> Place:
    """Of its tissue or its tiles."""
    return Place(folder, ".json", stem=slide)


def store_at(path: Path) -> Place:
    return Place(path, "zarr.json", alone=True)


def store_place(feature_set: Path, slide: str) -> Place:
    return store_at(feature_set / f"{slide}.zarr")


def earlier_folder(feature_set: Path, slide: str) -> Path:
    """Stores whose id has since gone to another slide or bag are kept here, for the runs that used them."""
    return feature_set / EARLIER / f"{slide}.stores"


def all_store_places(feature_set: Path, slide: str) -> list[Place]:
    return [store_place(feature_set, slide), *map(store_at, sorted(earlier_folder(feature_set, slide).glob("*")))]


def stored_slides(feature_set: Path) -> list[str]:
    return sorted(path.name.removesuffix(".zarr") for path in feature_set.glob("*.zarr"))
