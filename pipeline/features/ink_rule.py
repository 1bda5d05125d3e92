"""Which ink rule a call uses. A folder keeps the one that it has, so that an upgrade recomputes nothing."""

from collections.abc import Mapping

from wsi_pipeline.features.plans import make_plan
from wsi_pipeline.features.records import Identity
from wsi_pipeline.features.roster_records import Roster
from wsi_pipeline.runner.console import say
from wsi_pipeline.runner.folder import OutputFolder
from wsi_pipeline.settings.sections import Settings, Upstream
from wsi_pipeline.stages.extract.encoders.weights import Weights

BETTER_RULE = "Rule 2 loses less tissue and keeps less ink. To change to it, add --set segment.ink_rule=2 to `run`"


def with_ink_rule(folder: OutputFolder, roster: Roster, settings: Settings, weights: list[Weights]) -> Settings:
    """Return the settings with the folder's rule, unless they name one."""
    if "ink_rule" in settings.segment.model_fields_set:
        return settings
    first = settings.model_copy(update={"segment": settings.segment.model_copy(update={"ink_rule": 1})})

    def is_stored(under: Settings) -> bool:
        plan = make_plan(under, "extract", weights)
        patterns = [
            f"tissue/{plan.tissue_key}*",
            *(f"features/*-{name.rpartition('-')[2]}*" for name in plan.feature_sets),
        ]
        return any(any(folder.root.glob(pattern)) for pattern in patterns)

    # Results may have been copied here without the roster.
    if not (_rule_of(folder, roster) == 1 if roster.enrolments else is_stored(first) and not is_stored(settings)):
        return settings
    say(f"This folder keeps ink rule 1, which its outlines were made with. {BETTER_RULE}; it encodes only new tiles.")
    return first


def without_twins(folder: OutputFolder, roster: Roster, sets: Mapping[str, Identity], settings: Upstream) -> list[str]:
    """Of feature sets that are alike but for their ink rule, keep those of the call's rule, or else of the folder's."""
    rule = settings.segment.ink_rule if "ink_rule" in settings.segment.model_fields_set else _rule_of(folder, roster)
    rules = {name: each.plan.ink_rule for each in roster.enrolments for name in each.plan.feature_sets}
    ours = [identity for name, identity in sets.items() if rules.get(name) == rule]
    return [name for name, identity in sets.items() if rules.get(name, rule) == rule or identity not in ours]


def _rule_of(folder: OutputFolder, roster: Roster) -> int | None:
    """Return the rule of the latest training features. A look at outlines, or a visiting model, changes nothing."""
    plans = sorted(
        (each.plan for each in roster.enrolments),
        key=lambda plan: (
            not plan.for_prediction,
            any(folder.feature_set(name).exists() for name in plan.feature_sets),
        ),
    )
    return plans[-1].ink_rule if plans else None
