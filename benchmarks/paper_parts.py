"""What DeltaMIL's mixer and Querent's region scorer contribute, in trained runs of a slide-level task of two classes.

    python benchmarks/paper_parts.py FOLDER/layout-160-2000-1/out/runs/{deltamil,querent}

Each fold's model predicts its own test slides: as trained, and then with the mixer's output zeroed (DeltaMIL) or with
random regions (Querent). For Querent it also gives the share of full attention that falls on the regions chosen.
The recipes `deltamil-ablations` and `querent-ablations` train without these parts instead.
"""

import argparse
import csv
import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from sklearn.metrics import roc_auc_score

from wsi_pipeline.features.bags import load_features
from wsi_pipeline.features.places import store_place
from wsi_pipeline.features.records import Store
from wsi_pipeline.stages.aggregate.bags import Bag, join_slides
from wsi_pipeline.stages.aggregate.model import Model
from wsi_pipeline.stages.aggregate.networks import querent
from wsi_pipeline.stages.tasks.catalogue import TASKS

MEASURED_BAGS, EVERY_NTH_QUERY = 10, 8


def folds(run: Path) -> Iterator[tuple[Model, list[Bag], list[str]]]:
    """Yield each fold's model, test bags and their labels."""
    (features,) = (run.parents[1] / "features").iterdir()
    rows = list(csv.DictReader((run / "predictions.csv").read_text().splitlines()))
    for index, name in enumerate(sorted({row["fold"] for row in rows})):
        described = json.loads((run / "folds" / f"fold-{index}.json").read_text())["model"]
        weights, tested = load_file(run / "model" / f"fold-{index}.safetensors"), [r for r in rows if r["fold"] == name]
        stores = (store_place(features, row["slide_id"]).open(Store) for row in tested)
        bags = [join_slides([load_features(store)]) for store in stores if store]
        yield Model.restore(TASKS["classification"], described, weights), bags, [row["label"] for row in tested]


@torch.no_grad()
def attention_shares(model: Model, bag: Bag) -> list[float]:
    """Return the share of full attention on the chosen regions, on random ones and on the best ones."""
    network, (features, cells) = model.network.aggregator, model.inputs(bag)
    tiles = network.attention_norm(network.stem(features if cells is None else features[network.order(cells)]))
    q, k, _ = network.attention.qkv(tiles).view(len(tiles), 3, querent.HEADS, -1).permute(1, 2, 0, 3)
    mass, chosen = querent.region_mass(q[:, ::EVERY_NTH_QUERY], k), network.attention.choose(tiles)
    if chosen is None:
        return [1, 1, 1]
    chosen, count = chosen[::EVERY_NTH_QUERY], chosen.shape[1]
    return [mass.gather(1, chosen).sum(1).mean(), count / mass.shape[1], mass.topk(count).values.sum(1).mean()]


def ablate(model: Model) -> None:
    if model.settings.aggregator == "querent":
        model.network.aggregator.attention.scorer, model.network.aggregator.attention.selection = None, "random"
    for weight in model.network.mixer_end_parameters():
        weight.data.zero_()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", type=Path, nargs="+", help="each in an output folder with one feature set")
    print(
        "| Run | Fold | AUC | Without the part | Attention on chosen, random and best regions |\n|---|--:|--:|--:|---|"
    )
    for run in parser.parse_args().runs:
        for fold, (model, bags, labels) in enumerate(folds(run)):
            shares = ""
            if model.settings.aggregator == "querent":
                means = np.mean([attention_shares(model, bag) for bag in bags[:MEASURED_BAGS]], 0)
                shares = ", ".join(f"{share:.1%}" for share in means)
            whole = roc_auc_score(labels, model.predict(bags)[:, 1])
            ablate(model)
            without = roc_auc_score(labels, model.predict(bags)[:, 1])
            print(f"| {run} | {fold} | {whole:.3f} | {without:.3f} | {shares} |", flush=True)


if __name__ == "__main__":
    main()
