"""The methods paragraph: what a run did, in words for a paper."""

from collections import defaultdict

from wsi_pipeline.files import Record
from wsi_pipeline.stages.aggregate.networks.settings import NetworkSettings
from wsi_pipeline.training.runs import Run

LOSSES = {"discrete": "a discrete-time survival likelihood over {bins} bins", "cox": "the Cox partial likelihood"}


def methods_paragraph(run: Run, members: dict[str, list[Run]] | None = None) -> str:
    """`members` are a comparison's runs by model: each model has settings of its own."""
    sentences = [_features(run.record["features"])]
    if run.record["kind"] == "predict":
        sentences.append(
            f"Predictions are the mean output of the cross-validation models of a previously trained {_model(run)}."
        )
    else:
        sentences += [*_aggregation(run, members), _folds(run)]
    if members and (seeds := len(next(iter(members.values())))) > 1:
        sentences.append(f"This was repeated with {seeds} seeds, and the scores were averaged.")
    if run.record["kind"] == "compare" or run.scored():
        sentences.append("Intervals are 95% percentile intervals from 1,000 bootstrap resamples of patients.")
    return " ".join([*sentences, f"The analysis used wsi-pipeline {run.record['versions']['wsi-pipeline']}."])


def _features(features: Record) -> str:
    identity, settings = features["identity"], features["settings"]
    if "imported_from" in identity:
        return f"Tile features of {features['width']} values were computed elsewhere (encoder: {identity['encoder']})."
    segment = settings["segment"]
    area = "The whole scanned area was" if segment["method"] == "all" else "Tissue was segmented by optical density and"
    regions = ", within the supplied regions" if segment["include"] or segment["exclude"] else ""
    fast = ", read from a lower pyramid level where there was one," if identity["read"] == "fast" else ""
    return (
        f"{area} cut into non-overlapping tiles of {identity['tile_size']} pixels at {identity['mpp']:g} µm per pixel"
        f"{regions}; tiles with at least {settings['tile']['min_tissue']:.0%} tissue were kept. Each tile{fast} was "
        f"resized and encoded to {features['width']} values by {identity['extractor']}, with frozen weights."
    )


def _model(run: Run, name: str | None = None) -> str:
    """Name the network with every switch that is not at its default, so that an ablation never passes for the whole."""
    network = dict(run.record["settings"]["network"])
    aggregator, defaults = network.pop("aggregator"), NetworkSettings().model_dump()
    details = [f"{key} = {str(value).lower()}" for key, value in network.items() if value != defaults[key]]
    if name and name != aggregator:
        details.insert(0, aggregator)
    return (name or aggregator) + (f" ({', '.join(details)})" if details else "")


def _aggregation(run: Run, members: dict[str, list[Run]] | None) -> list[str]:
    models_by_training = defaultdict(list)
    for name, member in [(name, runs[0]) for name, runs in members.items()] if members else [(None, run)]:
        models_by_training[_training(member)].append(_model(member, name))
    return [
        f"One bag per {run.record['level']} was aggregated by {', '.join(models)}, {training}."
        for training, models in models_by_training.items()
    ]


def _training(run: Run) -> str:
    train = run.record["settings"]["train"]
    loss = {
        "classification": {"loss": "class-weighted cross-entropy"}.get(train["balance"], "cross-entropy"),
        "regression": "squared error",
        "survival": LOSSES[train["survival_loss"]].format(**train),
    }[run.task]
    measures = {
        "standardised features": train["standardise"],
        "balanced sampling": train["balance"] == "sampling",
        f"{train['tile_dropout']:.0%} tile dropout": train["tile_dropout"],
        f"a squared-logit penalty of {train['logit_penalty']:g}": train["logit_penalty"],
        f"any residual branches' initial scale and learning rate multiplied by {train['branch_gain']:g}": train[
            "branch_gain"
        ]
        < 1,
        "a pull towards proportional hazards": "bins" in loss and train["proportional_pull"],
        "a moving average of the weights": train["averaging"],
    }
    used = ", ".join(name for name, on in measures.items() if on)
    optimiser = {"adam": "Adam", "adamw": "AdamW"}[train["optimiser"]]
    return (
        f"trained on {loss} with {optimiser} (learning rate {train['learning_rate']:g}, weight decay "
        f"{train['weight_decay']:g}) for at most {train['epochs']} epochs{f', with {used}' if used else ''}"
    )


def _folds(run: Run) -> str:
    split, site = run.record["settings"]["split"], run.record["settings"]["labels"]["site_column"]
    unit = "patient" if run.record["patients_known"] else "slide (patients were not known)"
    if split["file"] or split["fold_column"]:
        folds = "Folds were supplied" + (
            ", and patients were allowed on both sides" if split["allow_patient_overlap"] else ""
        )
    else:
        folds = f"We used {split['folds']}-fold stratified cross-validation grouped by {'site' if site else unit}"
    stopping = "The last epoch was kept"
    if split["validation_share"]:
        stopping = "The epoch was chosen on a validation part held out from each fold's training data"
    return f"{folds}. {stopping}; each test fold was scored once, and scores are means over folds."
