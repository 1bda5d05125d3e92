"""`load_model`: a saved model, for bags that are in memory."""

from wsi_pipeline.models.prediction.loaded_model import LoadedModel
from wsi_pipeline.models.saved_model import SavedModel
from wsi_pipeline.runner.workers.hardware import choose_device
from wsi_pipeline.settings.config import PathLike
from wsi_pipeline.stages.common.user_code import PassedCode


def load_model(path: PathLike, *, aggregator: str | type | None = None, device: str = "cpu") -> LoadedModel:
    """Open a saved model, to call it on bags that are in memory.

    Args:
        path: A model folder, the run that holds one, or hf:OWNER/NAME.
        aggregator: For a model of your own aggregator, its class or its name as MODULE:CLASS.
        device: Where it runs: cpu, mps, cuda, cuda:N or auto.
    """
    named = PassedCode(aggregator) if isinstance(aggregator, type) else aggregator
    return LoadedModel(SavedModel.open(path).trusting(named), choose_device(device))
