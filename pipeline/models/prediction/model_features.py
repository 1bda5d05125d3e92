"""The features that a saved model takes: the settings that make them from slides, and the refusal of any others."""

from collections.abc import Sequence

from wsi_pipeline.features.importing import UNNAMED
from wsi_pipeline.features.masking.tile_rules import flag_kinds
from wsi_pipeline.features.records import Extraction, Features, Identity, Import, MaskKind, TileRule
from wsi_pipeline.models.saved_model import SavedModel
from wsi_pipeline.settings.config import Values, build_settings, flatten
from wsi_pipeline.settings.sections import Settings
from wsi_pipeline.stages.common.errors import UsageError
from wsi_pipeline.stages.common.user_code import registered
from wsi_pipeline.stages.evaluate.confidence.tiling import check_tiling
from wsi_pipeline.stages.extract.encoders.catalogue import find_encoder

OF_THE_COHORT = (
    "labels.", "name", "features", "network.", "slides.slide_mpp", "segment.", "tile.", "extract.extractor",
    "extract.weights", "extract.read", "extract.stain", "extract.colour", "evidence.positive", "evidence.sensitivity",
    "evidence.specificity", "evidence.horizons", "evidence.subgroups", "tune", "final", "learning_curve", "bags.",
)  # fmt: skip
"""How the names begin of a config file's settings that describe a training cohort, and not new slides."""
FROM_THE_MODEL = ("segment.", "tile.", "extract.")
"""A resolution is not among these: one that was given for the training slides says nothing of other slides."""


def settings_for(model: SavedModel, configured: Values, given: Values, from_slides: bool) -> Settings:
    """Return the settings of a call that applies a model.

    Args:
        configured: What config files set. What they say about a training cohort is left out.
        given: What the call itself sets, which wins.
        from_slides: Whether features are to be made, which is then done as they were for training.
    """
    general = {name: value for name, value in configured.items() if not name.startswith(OF_THE_COHORT)}
    if "labels.exclude_slides" in configured:  # A withdrawn slide is withdrawn from every use.
        general["labels.exclude_slides"] = configured["labels.exclude_slides"]
    if configured.get("network.aggregator") == model.aggregator:
        general["network.aggregator"] = model.aggregator
    if not from_slides:
        return build_settings(general, given)
    if isinstance(model.record.features.identity, Import):
        raise UsageError(
            "This model was trained on imported features, which wsi-pipeline cannot make from slides. "
            "Import the new slides' features too, and give --features NAME."
        )
    stored = flatten(model.record.features.settings, str(model.folder))
    trained = {name: value for name, value in stored.items() if name.startswith(FROM_THE_MODEL)}
    trained["extract.weights"] = []
    if "extract.extractor" not in given:
        _refuse_unnamed_code(trained, configured)
    if "extract.weights" not in given:
        trained["extract.weights"] = _weights(model, build_settings(general, trained, given), configured)
    return build_settings(general, trained, given)


def _refuse_unnamed_code(trained: Values, configured: Values) -> None:
    allowed = {*registered("extractor"), *build_settings(configured).extract.extractor}
    for name in build_settings(trained).extract.extractor:
        if name not in allowed and find_encoder(name).library == "own":
            raise UsageError(
                f"This model's encoder is {name!r}, and a model folder never runs code by itself. "
                "If you have that code and trust it, name it with --extractor."
            )


def _weights(model: SavedModel, call: Settings, configured: Values) -> list[str]:
    """Return the encoder's local weights. The model names no path, but its run or a config file may."""
    encoders = list(call.extract.extractor)
    if encoders != model.record.features.settings["extract"]["extractor"]:
        return []
    weights = model.origins(call.out).encoder_weights()
    in_config = build_settings(configured).extract
    if not weights and list(in_config.extractor) == encoders:
        weights = list(in_config.weights)
    return weights


def check_identity(model: SavedModel, identity: Identity, name: str) -> None:
    """Refuse features that mean something else than the model's did. Equal width proves nothing."""
    if isinstance(identity, Extraction) and identity.without_imports() == model.record.features.identity:
        return
    trained = dict(model.record.features.identity)
    given = dict(identity)
    was_imported = isinstance(model.record.features.identity, Import)
    unknown = set()
    if was_imported and isinstance(identity, Import):
        unknown = {field for field in ("tile_size", "mpp") if None in (given[field], trained[field])}
        if "pt" in (given["imported_from"], trained["imported_from"]):  # A bare .pt file does not say who made it.
            unknown.add("imported_from")
    differing = [field for field in trained | given if field not in unknown and given.get(field) != trained.get(field)]
    if not differing:
        return
    if was_imported:
        remedy = "Import features of the same encoder and tiling; `import --encoder NAME` says which it was."
    elif all("sha256" in field for field in differing):
        remedy = "Use the very --weights, and for your own encoder the very code, that made its features."
    else:
        remedy = "Give the slides with no feature flags, and the right ones are extracted."
    found = [f"{field} {str(given.get(field))[:40]}, not {str(trained.get(field))[:40]}" for field in differing]
    raise UsageError(f"The model was trained on other features: {name} has {'; '.join(found)}. {remedy}")


def rules_of(model: SavedModel, settings: Settings) -> list[TileRule]:
    """Return the rules by which the model's training tiles were chosen, but for those that the call turns off."""
    given = flag_kinds(settings)
    # Regions of the user's own replace a selection of what to keep. What they leave out adds to the model's.
    off = {kind for kind, is_on in given.items() if not is_on or kind == "include"}
    rules = [rule for rule in model.record.features.rules if rule.kind not in off]
    for rule in rules:
        if rule.is_selection and not rule.classifier and rule.kind not in given:
            raise UsageError(
                f"The model {rule.describe()}, but cannot find those in its own features. Run `select` on "
                f"the new slides too, and give its regions with --{rule.kind}. For all tiles, give --{rule.kind} none."
            )
    return [rule for rule in rules if rule.classifier or not rule.is_selection]


def require_regions(model: SavedModel, settings: Settings, masks: Sequence[MaskKind] = ()) -> None:
    """Refuse whole slides for a model that has seen only outlined regions. `masks` are those that the bags have."""
    trained = model.record.features
    was_outlined = "include" in trained.masks and all(rule.kind != "include" for rule in trained.rules)
    if was_outlined and "include" not in [*flag_kinds(settings), *masks]:
        raise UsageError(
            "The model was trained only on the tiles inside --include regions, and these slides have none. Give "
            "their regions with --include FOLDER. For all tiles, give --include none."
        )


def check_features(model: SavedModel, features: Features, same_tile_width: bool) -> list[str]:
    """Refuse features that the model does not take. Return warnings of what is different or unknown about the rest."""
    check_identity(model, features.identity, features.name)
    trained = model.record.features
    identity = features.identity
    warnings = []
    if not isinstance(identity, Import):
        if _tile_choice(features) != _tile_choice(trained):
            warnings.append(
                "These tiles were chosen with other tissue settings, overlap or --include than the training slides'."
            )
        return warnings
    if identity.encoder.startswith(UNNAMED):
        warnings.append(
            "The encoder of these features is unknown, so it may not be the model's. `import --encoder` names it."
        )
    both_stated = all(stated.tile_size and stated.mpp for stated in (identity, trained.identity))
    if not both_stated and (doubt := check_tiling(trained.tiling, features.tiling, same_tile_width)):
        warnings.append(doubt)
    return warnings


def _tile_choice(features: Features) -> list[object]:
    return [features.settings.get("segment"), features.settings.get("tile"), "include" in features.masks]
