"""`promote` and `rollback`: move a name's aliases, and record who did so."""

import getpass
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Unpack

from cytoserve.data.channels import AliasAssignments
from cytoserve.data.manifest.reading import ManifestOptions, ManifestSource
from cytoserve.engine.predictor import Predictor
from cytoserve.errors import InputError, format_option
from cytoserve.registry import promotion
from cytoserve.registry.client import Registry
from cytoserve.registry.references import CHAMPION, check_model_name
from cytoserve.workflows.cases import read_model_manifest
from cytoserve.workflows.options import LabelArguments, convert_argument, parse_manifest_options, validate_arguments

if TYPE_CHECKING:
    from cytoserve.evaluation.comparison import PairedComparison

RECORDED_METRICS = ("auc", "recall", "specificity", "withheld")


@dataclass(frozen=True)
class PromotionResult:
    """The outcome of a promotion or a rollback.

    Attributes:
        name: The registered name.
        version: The number of the version that was to get the alias.
        alias: The alias.
        promoted: Whether the alias moved. It is False for a dry run, or if the version had the alias already.
        previous_version: The version that had the alias before, or None.
        incumbent_version: The version of the `comparison`: `previous_version`, or else the champion.
        comparison: The two versions' metrics on the manifest, if one was given.
    """

    name: str
    version: int
    alias: str
    promoted: bool
    previous_version: int | None
    incumbent_version: int | None = None
    comparison: PairedComparison | None = None


class WorseModelError(InputError):
    """The challenger is significantly worse than the incumbent.

    Attributes:
        result: The rejected promotion, with its comparison.
    """

    result: PromotionResult


def promote(
    model: str,
    *,
    alias: str = CHAMPION,
    manifest: ManifestSource | None = None,
    dry_run: bool = False,
    force: bool = False,
    by: str | None = None,
    marker_alias: AliasAssignments | None = None,
    **options: Unpack[LabelArguments],
) -> PromotionResult:
    """Make a version its name's champion, which is what the bare name means, or give it another alias.

    Args:
        model: `NAME/VERSION`.
        alias: The alias to move.
        manifest: Labelled cases that neither version was trained on, in any form that `train` accepts. The version is
            compared on them with the aliased version or, if there is none, with the champion.
        dry_run: Whether to compare the versions without moving the alias.
        force: Whether to promote a version that is significantly worse.
        by: The name to record. It defaults to the login name.
        marker_alias: The spellings of the models' markers in `manifest`, as `alias` in `Predictor.predict`.
        **options: See `LabelArguments`.

    Raises:
        CytoserveError: `worse_model` if the version is significantly worse in AUC, recall, specificity or the rate of
            withheld calls. Its `result` attribute has the comparison.
    """
    manifest_options = parse_manifest_options(validate_arguments(options, LabelArguments, promote), marker_alias)
    dry_run, force = convert_argument("dry_run", dry_run, bool), convert_argument("force", force, bool)
    alias = _normalise_alias(alias)
    if dry_run and manifest is None:
        raise InputError(
            "bad_option", f"{format_option('dry_run')} compares the versions on {format_option('manifest')}."
        )
    registry = Registry()
    version = registry.resolve_version(model)
    previous = promotion.get_alias_version(registry, version.name, alias)
    previous_number = previous.version if previous else None
    if previous == version:
        return PromotionResult(version.name, version.version, alias, False, previous_number)
    incumbent_number, comparison, evidence = None, None, {}
    if manifest is not None:
        incumbent = previous or registry.resolve_version(f"{version.name}@{CHAMPION}")
        incumbent_number = incumbent.version
        comparison = _compare_versions(
            registry.load_predictor(version), registry.load_predictor(incumbent), manifest, manifest_options
        )
        evidence = {
            **{name: comparison.challenger[name] for name in RECORDED_METRICS},
            **{f"champion_{name}": comparison.incumbent[name] for name in RECORDED_METRICS},
            "cases": comparison.case_count,
            **{f"auc_difference{end}": comparison.differences[f"auc{end}"] for end in ("", "_low", "_high")},
        }
    worse_metrics = [] if comparison is None else comparison.worse_metrics
    is_rejected = bool(worse_metrics) and not (force or dry_run)
    promoted = not (dry_run or is_rejected)
    result = PromotionResult(
        version.name, version.version, alias, promoted, previous_number, incumbent_number, comparison
    )
    if is_rejected:
        figures = (
            f"{name} ({evidence[name]:.3f} against {evidence[f'champion_{name}']:.3f})" for name in worse_metrics
        )
        error = WorseModelError(
            "worse_model",
            f"{version} is significantly worse than {incumbent} in {', '.join(figures)}. "
            f"{format_option('force', True)} promotes it.",
        )
        error.result = result
        raise error
    if promoted:
        promotion.promote_version(registry, version, alias, _get_user_name(by), evidence)
    return result


def rollback(name: str, *, alias: str = CHAMPION, by: str | None = None) -> PromotionResult:
    """Return an alias to the version that had it before the last promotion. Each call undoes one more promotion.

    Args:
        name: The registered name.
        alias: The alias to move.
        by: The name to record. It defaults to the login name.

    Raises:
        CytoserveError: `no_rollback`, if no recorded promotion is left to undo.
    """
    alias = _normalise_alias(alias)
    check_model_name(name)
    registry = Registry()
    current = registry.resolve_version(f"{name}@{alias}")
    restored = promotion.get_rollback_version(registry, current, alias)
    promotion.promote_version(registry, restored, alias, _get_user_name(by), {}, rollback=True)
    return PromotionResult(name, restored.version, alias, True, current.version)


def _normalise_alias(alias: str) -> str:
    alias = convert_argument("alias", alias, str)
    if "=" in alias:
        raise InputError(
            "bad_option",
            f"here {format_option('alias')} is the registry alias to move. For the spelling of a marker, use "
            f"{format_option('marker_alias')}.",
        )
    if not re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", alias) or re.fullmatch(r"latest|v\d+", alias.lower()):
        raise InputError("bad_option", "an alias has letters, digits, '-' and '_', and is not `latest` or like `v1`.")
    # `Champion` would be a different alias, which the bare name does not follow.
    return CHAMPION if alias.lower() == CHAMPION else alias


def _get_user_name(by: str | None) -> str:
    by = convert_argument("by", by, str | None)
    try:
        return (by or "").strip() or getpass.getuser()
    except KeyError, OSError:  # A container's user can have a number and no name.
        raise InputError(
            "bad_option", f"this account has no login name to record. Set {format_option('by')}."
        ) from None


def _compare_versions(
    challenger: Predictor, incumbent: Predictor, source: ManifestSource, options: ManifestOptions
) -> PairedComparison:
    from cytoserve.evaluation.comparison import PairedComparison
    from cytoserve.evaluation.validation.cases import evaluate_manifest, to_predictions

    classes = incumbent.card.classes
    if set(challenger.card.classes) != set(classes) or bool(challenger.card.visits) != bool(incumbent.card.visits):
        raise InputError("bad_option", "the two versions have different classes or cases. Validate each separately.")
    predictions = [
        to_predictions(
            evaluate_manifest(model, read_model_manifest(source, options, model.card, labelled=True)), classes
        )
        for model in (challenger, incumbent)
    ]
    return PairedComparison.from_predictions(*predictions)
