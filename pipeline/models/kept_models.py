"""How a run of predictions finds its model again, so that `explain` can use the very one.

A run refers to its model by the checksum of model.json. A model from another place is copied into the output
folder once, under models/, however many runs use it.
"""

from contextlib import suppress
from itertools import chain

from wsi_pipeline.models.model_folder import MODEL_FILE
from wsi_pipeline.models.saved_model import SavedModel
from wsi_pipeline.runner.files import remove
from wsi_pipeline.runner.folder import OutputFolder
from wsi_pipeline.stages.common.digests import checksum

KEPT_MODELS = "models"


def find_model(folder: OutputFolder, wanted: str) -> SavedModel | None:
    """Return a sound model in the output folder whose model.json has the checksum `wanted`."""
    kept = folder.root / KEPT_MODELS / wanted / MODEL_FILE
    for path in chain([kept], folder.runs.glob(f"*/*/{MODEL_FILE}")):
        with suppress(FileNotFoundError):  # A run may be renamed at any time.
            if checksum(path.read_bytes()) == wanted:
                model = SavedModel.at(path.parent)
                if model and model.checksum == wanted and model.stored.is_sound():
                    return model
    return None


def keep_model(folder: OutputFolder, model: SavedModel) -> None:
    """Copy a model into the output folder, unless it is there already."""
    with folder.lock("model", model.checksum):
        if find_model(folder, model.checksum):
            return
        partial = folder.workplace("model", model.checksum)
        remove(partial)
        model.stored.copy_to(partial)
        target = folder.root / KEPT_MODELS / model.checksum
        remove(target)
        target.parent.mkdir(exist_ok=True)
        partial.rename(target)
