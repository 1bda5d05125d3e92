"""Feature sets that lie in other folders. An output folder has a symbolic link to each, in linked/, and only reads it.

Whatever writes, removes or updates feature sets looks in features/, and so never meets one of these.
"""

from contextlib import suppress
from pathlib import Path

from wsi_pipeline.features.places import stored_slides
from wsi_pipeline.runner.folder import OutputFolder
from wsi_pipeline.stages.common.digests import digest
from wsi_pipeline.stages.common.errors import UsageError


def is_a_path(features: str | None) -> bool:
    """Tell whether --features gives a path. No set's name has a slash."""
    return features is not None and "/" in features


def require_features(folder: OutputFolder, features: str | None) -> None:
    """Refuse an output folder that holds no results, unless the features are to come from another."""
    if not is_a_path(features):
        folder.require()


def link_set(folder: OutputFolder, path: Path) -> str:
    """Return the name under which the set at `path` is known in this output folder, and link it if it is new."""
    target = path.resolve()
    if not stored_slides(target):
        raise UsageError(
            f"--features {path} holds no feature stores. Give an output folder, or one of the sets under its "
            "features/. Another tool's files need `wsi-pipeline import`."
        )
    if (folder.root / "features" / target.name).resolve() == target:
        return target.name
    name = f"{target.name}.{digest(str(target))[:8]}"
    folder.prepare()
    folder.linked.mkdir(exist_ok=True)
    with suppress(FileExistsError):
        (folder.linked / name).symlink_to(target, target_is_directory=True)
    return name


def home_of(folder: OutputFolder, name: str) -> tuple[OutputFolder, str] | None:
    """Return the output folder that has a set under its features/, and its name there. A bare copy has none."""
    if not folder.is_linked(name):
        return folder, name
    target = folder.feature_set(name).resolve()
    return (OutputFolder(target.parents[1]), target.name) if target.parent.name == "features" else None
