"""Loads a cohort for each requested variant, and reports how it was interpreted."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from cytoserve.data.manifest.reading import Manifest
from cytoserve.errors import InputError, format_option, prefix_errors
from cytoserve.models.variants import BurdenMode, Variant, VisitMode
from cytoserve.preprocessing.panel import Panel
from cytoserve.preprocessing.panel_fitting import PanelPlan, fit_panel
from cytoserve.training.cohort.loading import Cohort, make_sample_reader, validate_cohort
from cytoserve.training.cohort.options import CohortOptions, TrainingOptions
from cytoserve.training.settings import create_settings
from cytoserve.workflows.reporter import Reporter

MAX_LISTED_MARKERS = 60
COMPENSATION_DESCRIPTIONS = {
    "required": "compensated",
    "never": "never compensated",
    "if_present": "no compensation needed",
    "applied": "compensated already",
}


@dataclass(frozen=True)
class TrainingTask:
    """A variant, the cohort as that variant reads it, its settings, and the names of those that the user fixed."""

    variant: Variant
    cohort: Cohort
    settings: Any
    fixed_settings: frozenset[str]


def load_cohorts(
    manifest: Manifest, variants: Sequence[Variant], options: CohortOptions, visit_mode: VisitMode | None = None
) -> tuple[dict[Variant, Cohort], dict[Variant, InputError]]:
    """Load the same cases for each variant, reading each sample once.

    If any variant groups a subject's visits into one case, all of them do, so that they share their cases and folds.

    Returns:
        The cohorts in the order of `variants`, and the error of each variant that cannot use the manifest.
    """
    read_sample = make_sample_reader(manifest)
    cohorts: dict[Variant, Cohort] = {}
    errors = {}
    priorities = [VisitMode.LONGITUDINAL, VisitMode.AUTOMATIC, VisitMode.SEPARATE]
    for variant in sorted(variants, key=lambda variant: priorities.index(variant.visit_mode)):
        if any(len(cohort.visits) > 1 for cohort in cohorts.values()):
            visit_mode = VisitMode.LONGITUDINAL
        try:
            with prefix_errors(manifest.name):
                cohorts[variant] = validate_cohort(manifest, variant, options, read_sample, visit_mode).require_cohort()
        except InputError as error:
            errors[variant] = error
    return {variant: cohorts[variant] for variant in variants if variant in cohorts}, errors


def create_tasks(cohorts: Mapping[Variant, Cohort], overrides: Mapping[str, Any]) -> list[TrainingTask]:
    """Apply the `overrides`: `steps` to every variant that has that setting, and `cellcnn.steps` to that variant."""
    variant_overrides: dict[Variant, dict[str, Any]] = {variant: {} for variant in cohorts}
    for key, value in sorted(overrides.items(), key=lambda item: "." in item[0]):
        prefix, _, name = key.rpartition(".")
        if prefix:
            targets = [variant for variant in cohorts if variant.name.replace("-", "_") == prefix.replace("-", "_")]
        else:
            targets = [variant for variant in cohorts if len(cohorts) == 1 or name in asdict(variant.family.settings())]
        if not targets:
            raise InputError("bad_setting", f"none of the variants has a setting {key}.")
        for variant in targets:
            variant_overrides[variant][name] = value
    return [
        TrainingTask(variant, cohorts[variant], create_settings(variant, values), frozenset(values))
        for variant, values in variant_overrides.items()
    ]


def report_tasks(tasks: Sequence[TrainingTask], options: TrainingOptions, reporter: Reporter) -> list[str]:
    """Report the cohort, the folds and any confounders, and return the warnings."""
    from cytoserve.evaluation.confounders import find_confounders
    from cytoserve.training.folds import count_folds_per_repeat, create_folds
    from cytoserve.training.tuning import get_tunable_settings

    # A longitudinal variant's grouping of the visits is the one that needs an explanation.
    described_task = max(tasks, key=lambda task: task.variant.visit_mode is VisitMode.LONGITUDINAL)
    cohort = described_task.cohort
    reporter.report_notice(describe_cohort(cohort, described_task.variant))
    if per_visit := [task.variant.name for task in tasks if len(cohort.visits) > 1 and not task.variant.takes_visits]:
        reporter.report_notice(
            f"These read one visit at a time, and may miss a change between visits: {', '.join(per_visit)}."
        )
    untuned_variants = [
        task.variant.name for task in tasks if not get_tunable_settings(task.settings, task.fixed_settings)
    ]
    if options.trials and untuned_variants:
        reporter.report_notice(
            f"These have no setting left for {format_option('trials')} to tune, and are fitted as they are: "
            f"{', '.join(untuned_variants)}."
        )
    fold_count = count_folds_per_repeat(create_folds(cohort, options))
    if options.by_batch and fold_count:
        reporter.report_notice(f"Holding out whole batches, in {fold_count} folds.")
    elif fold_count < options.folds:
        reporter.report_notice(
            f"Using {fold_count} folds, not {options.folds}: the rarest class has too few subjects for more."
        )
    warnings = find_confounders(cohort, options.seed)
    for warning in warnings:
        reporter.report_warning(warning)
    return warnings


def describe_cohort(cohort: Cohort, variant: Variant | None) -> str:
    """Return a summary of the cases and of each tube's panel. Fitting the panels can raise an `InputError`."""
    counts = ", ".join(f"{(cohort.labels == label).sum()} labelled {name}" for label, name in enumerate(cohort.classes))
    positive_class_text = f" The positive class is {cohort.classes[1]}." if len(cohort.classes) == 2 else ""
    lines = [f"{len(cohort.cases)} cases from {len(set(cohort.subjects))} subjects: {counts}.{positive_class_text}"]
    case_samples = [case_sample for case in cohort.cases for case_sample in case.case.samples]
    if cohort.visits:
        lines.append(f"A case is all of a subject's visits: {', '.join(cohort.visits)}.")
    elif len({case_sample.visit for case_sample in case_samples}) > 1:
        reason = (
            ": no visit occurs in two classes, so its name would leak the label" if cohort.visits_leak_label else ""
        )
        lines.append(f"Each visit is a case of its own{reason}.")
    if burdens := [burden for case in cohort.cases for burden in case.burdens if burden]:
        lines.append(f"Burdens above zero run from {100 * min(burdens):.3g}% to {100 * max(burdens):.3g}%.")
    for tube in cohort.tubes:
        panel = fit_panel(tube.panel, [member.sample for member in case_samples if member.tube == tube.name])
        values = _describe_expression(tube.panel, panel) or COMPENSATION_DESCRIPTIONS[panel.compensation.rule]
        lines.append(f"{'Panel' if tube.name is None else f'Tube {tube.name}'} ({values})")
        lines += _list_by_group("transform", zip(panel.names, map(str, panel.transforms), strict=True))
        lines += _list_by_group("left out,", tube.exclusions.items())
        if panel.cleanup.steps:
            lines.append(f"  events count after: {', '.join(panel.cleanup.steps)}")
        if panel.cell_type_column is not None:
            lines.append(f"  cell types: the column {panel.cell_type_column}")
    if variant and variant.burden_mode is BurdenMode.CALIBRATED_COUNT and not cohort.has_burdens:
        lines.append(f"No burdens were read, so they will be estimated. {format_option('burden')} names their column.")
    if cohort.cell_labels:
        lines.append(f"Cell labels were read for {len(cohort.cell_labels)} samples.")
    return "\n".join(lines)


def _describe_expression(plan: PanelPlan, panel: Panel) -> str | None:
    matrix = panel.expression.matrix
    if not plan.genes:
        return None if matrix == "X" else matrix
    values = "raw counts, scaled to 10,000 a cell" if panel.expression.counts else "normalised already"
    selection = "as named" if plan.markers else "the most variable, selected in each fold"
    return f"{matrix}: {values}; {len(panel.markers):,} of {len(plan.genes):,} genes, {selection}"


def _list_by_group(heading: str, names_and_groups: Iterable[tuple[str, str]]) -> list[str]:
    groups = defaultdict(list)
    for name, group in names_and_groups:
        groups[group].append(name)
    return [
        f"  {heading} {group}: {', '.join(names[:MAX_LISTED_MARKERS])}"
        + (f" and {len(names) - MAX_LISTED_MARKERS:,} more" if len(names) > MAX_LISTED_MARKERS else "")
        for group, names in groups.items()
    ]
