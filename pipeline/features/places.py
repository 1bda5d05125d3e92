"""Where a slide's tissue, tiles and stores lie in the output folder."""

from pathlib import Path

from wsi_pipeline.runner.stored import Place

EARLIER = ".earlier"


def slide_place(folder: Path, slide: str) -> Place:
    """Return the place of a slide's files in a folder of outlines or of tiles."""
    return Place(folder, ".json", stem=slide)


def store_at(path: Path) -> Place:
    return Place(path, "zarr.json", alone=True)


def store_place(feature_set: Path, slide: str) -> Place:
    return store_at(feature_set / f"{slide}.zarr")


def earlier_folder(feature_set: Path, slide: str) -> Path:
    """Return the folder that keeps a slide's replaced stores, for the runs that used them."""
    return feature_set / EARLIER / f"{slide}.stores"


def all_store_places(feature_set: Path, slide: str) -> list[Place]:
    """Return the place of a slide's store, and then those of the stores that it replaced."""
    earlier = sorted(earlier_folder(feature_set, slide).glob("*"))
    return [store_place(feature_set, slide), *map(store_at, earlier)]


def stored_slides(feature_set: Path) -> list[str]:
    """Return the ids of the stores that lie in a set's folder, whether or not its record lists them."""
    return sorted(path.name.removesuffix(".zarr") for path in feature_set.glob("*.zarr"))


def extractor_of(feature_set: str) -> str:
    """Return a set's name without its key: that of its extractor, or the one that it was imported as."""
    return feature_set.rpartition("-")[0]


def without_suffix(folder_name: str) -> str:
    """Return the name of a folder of results up to the end of its key: `uni-<key>` for `uni-<key>.2`."""
    extractor, dash, key = folder_name.rpartition("-")
    return extractor + dash + key.partition(".")[0]


def folders_of_same_key(path: Path) -> list[Path]:
    """Return the other folders of results that were made with the same settings, such as `<key>.2` for `<key>`."""
    name = without_suffix(path.name)
    siblings = sorted(path.parent.glob("*/"))
    return [other for other in siblings if other != path and without_suffix(other.name) == name]
