"""Print the public names, and each aggregator's logits from the weights in a folder. Missing weights are written."""

import inspect
import json
import sys
from functools import partial
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import typer

import wsi_pipeline
from wsi_pipeline.cli.commands import app
from wsi_pipeline.stages.aggregate.bags import Bag
from wsi_pipeline.stages.aggregate.grid import square_cells
from wsi_pipeline.stages.aggregate.model import Model
from wsi_pipeline.stages.aggregate.networks.settings import AGGREGATORS, NetworkSettings

if (Path(wsi_pipeline.stages.__file__).parent / "tasks").is_dir():
    from wsi_pipeline.settings.config import SHORT_NAMES, recipes
    from wsi_pipeline.settings.sections import FIELDS
    from wsi_pipeline.stages.tasks.catalogue import TASKS
    from wsi_pipeline.stages.tasks.classification.loss import CrossEntropy

    restore = partial(Model.restore, TASKS["classification"])
else:  # a release from before the tasks had a package
    from wsi_pipeline.config import FIELDS, SHORT_NAMES, recipes
    from wsi_pipeline.stages.aggregate.tasks import Classification as CrossEntropy

    restore = Model.restore

TILES, WIDTH = 300, 16


def names():
    yield from (*wsi_pipeline.__all__, *FIELDS, *SHORT_NAMES, *recipes())
    for name in wsi_pipeline.__all__:
        if not name.endswith("Error"):
            for position, each in enumerate(inspect.signature(getattr(wsi_pipeline, name)).parameters.values()):
                yield f"{name}({each.name})" + f" at {position}" * (each.kind is each.POSITIONAL_OR_KEYWORD)
    for name, command in typer.main.get_command(app).commands.items():
        yield from (f"{name} {flag}" for each in command.params for flag in (*each.opts, *each.secondary_opts))


def logits(aggregator, folder):
    weights, description = folder / f"{aggregator}.safetensors", folder / f"{aggregator}.json"
    if not weights.exists():
        torch.manual_seed(0)
        model = Model(NetworkSettings(aggregator=aggregator), CrossEntropy(["a", "b"], [1.0, 1.0]), WIDTH)
        for parameter in model.parameters():
            parameter.data += 0.02 * torch.randn_like(parameter)  # A weight that starts at zero would hide its path.
        safetensors.torch.save_file({name: each.contiguous() for name, each in model.state_dict().items()}, weights)
        description.write_text(json.dumps(model.describe()))
    model = restore(json.loads(description.read_text()), safetensors.torch.load_file(weights))
    bag = Bag(np.random.default_rng(0).normal(size=(TILES, WIDTH)).astype(np.float32), square_cells(TILES))
    return model.logits([bag]).tolist()


if __name__ == "__main__":
    found = {name: logits(name, Path(sys.argv[1])) for name in AGGREGATORS}
    print(json.dumps({"code": wsi_pipeline.__file__, "names": list(names()), "logits": found}))
