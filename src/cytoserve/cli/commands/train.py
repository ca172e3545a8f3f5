"""`cytoserve train`, `compare` and `robustness`."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from cytoserve.cli.options import CohortArgument, JsonOption, OofOption, TrainingOptionGroup, VariantOption, add_options
from cytoserve.cli.output import ConsoleReporter, format_with_interval, print_message, print_table, print_titled_table
from cytoserve.models.variants import DEFAULT_COMPARISON

if TYPE_CHECKING:
    from cytoserve.workflows.results import ComparisonResult, TrainingResult

MAX_PRINTED_MARKERS = 6
COMPARISON_HEADINGS = {
    "average_precision": "AP", "f1": "F1", "precision": "precision", "recall": "recall", "brier": "Brier",
    "burden_error": "burden error", "burden_correlation": "burden r",
}  # fmt: skip


@add_options(TrainingOptionGroup)
def train(
    cohort: CohortArgument,
    *,
    model: VariantOption = "auto",
    name: Annotated[str, typer.Option(help="The name to register the model under.")],
    cell_labels: Annotated[
        Path | None, typer.Option(metavar="DIR", help="For csnn-mrd: a file of 0 and 1 for each gated sample.")
    ] = None,
    oof: OofOption = None,
    as_json: JsonOption = False,
    **options: Any,
) -> None:
    """Cross-validate a model on a cohort, train it on all of it, and register it."""
    from cytoserve.reports.model.limits import compute_typical_limits
    from cytoserve.workflows import training

    result = training.train(
        cohort, model, name, cell_labels=cell_labels, oof=oof, reporter=ConsoleReporter(), **options
    )
    if as_json:
        record = {"name": name, "version": result.version, "variant": result.variant, "folds": result.folds}
        details = {"classes": result.model.card.classes, "metrics": result.metrics, "warnings": result.warnings}
        limits = [asdict(tube_limits) for tube_limits in compute_typical_limits(result.model.card)]
        print(json.dumps(record | details | {"limits": limits}))
    else:
        print_training_result(result)


@add_options(TrainingOptionGroup)
def compare(
    cohort: CohortArgument,
    models: Annotated[str, typer.Option(metavar="A,B", help="Variants, or `all` that suit the cohort.")] = ",".join(
        DEFAULT_COMPARISON
    ),
    name: Annotated[str, typer.Option(help="Each variant is registered as a version of this.")] = "comparison",
    oof: OofOption = None,
    as_json: JsonOption = False,
    **options: Any,
) -> None:
    """Cross-validate variants on the same folds, and register each. An interrupted run resumes where it stopped."""
    from cytoserve.workflows import training

    comparison = training.compare(cohort, models, name, oof=oof, reporter=ConsoleReporter(), **options)
    if not as_json:
        _print_comparison(comparison)
        return
    for variant, result in comparison.results.items():
        record = {"variant": variant, "name": name, "version": result.version, "metrics": result.metrics}
        print(json.dumps(record | {"against_best": comparison.against_best[variant], "warnings": comparison.warnings}))


@add_options(TrainingOptionGroup)
def robustness(
    cohort: CohortArgument,
    model: VariantOption = "auto",
    studies: Annotated[
        str | None, typer.Option(metavar="A,B", help="Any of cells, subjects, visits and cell-types. By default, all.")
    ] = None,
    as_json: JsonOption = False,
    **options: Any,
) -> None:
    """Cross-validate a variant with fewer cells, fewer subjects, missing visits and wrong cell types."""
    from cytoserve.workflows.training import study_robustness

    for result in study_robustness(cohort, model, studies, reporter=ConsoleReporter(), **options):
        line = f"{result.study:<10} {result.kept:>4.0%} kept  AUC {format_with_interval(result.metrics, 'auc', '.2f')}"
        if result.differences:
            line += f"  change {format_with_interval(result.differences, 'auc', '+.2f')}"
        print_message(json.dumps(asdict(result)) if as_json else line)


def print_training_result(result: TrainingResult) -> None:
    """Print the metrics, the limits, the most important markers and the registered version."""
    from cytoserve.reports.model.limits import build_limits_table

    metrics, card, reference = result.metrics, result.model.card, f"{result.name}/{result.version}"
    if metrics:
        print_message(f"Cross-validated in {result.folds} folds, with 95% intervals:")
        rows = [
            (name, f"{value:.3f}", f"{metrics[f'{name}_low']:.3f} to {metrics[f'{name}_high']:.3f}")
            for name, value in metrics.items()
            if f"{name}_low" in metrics
        ]
        print_table(rows, "  ")
        _warn_if_at_chance(metrics, "the model")
    else:
        print_message("Not cross-validated, so the model's probabilities are not calibrated.")
    if limits_table := build_limits_table(card):
        print_titled_table(limits_table)
        print_message()
    for tube in card.tubes:
        if tube.is_exploratory:
            location = "" if tube.name is None else f" in tube {tube.name}"
            print_message(f"Exploratory: nothing{location} was significant. See `cytoserve explain {reference}`.")
    print_message(f"Most important markers: {', '.join(list(card.importances)[:MAX_PRINTED_MARKERS])}")
    status = "as its champion" if result.version == 1 else f"and `cytoserve promote {reference}` makes it the champion"
    print_message(f"Registered {reference}, {status}.")


def _print_comparison(comparison: ComparisonResult) -> None:
    ranking = comparison.ranking
    names = [name for name in COMPARISON_HEADINGS if any(name in result.metrics for result in ranking)]
    rows = [("variant", "model", "AUC (95% interval)", "against the best", *map(COMPARISON_HEADINGS.get, names))]
    for result in ranking:
        auc = format_with_interval(result.metrics, "auc", ".2f")
        difference = format_with_interval(comparison.against_best[result.variant], "auc", "+.2f")
        values = (f"{result.metrics[name]:#.3g}" if name in result.metrics else "" for name in names)
        rows.append(
            (
                result.variant,
                f"{result.name}/{result.version}",
                auc,
                "" if result is ranking[0] else difference,
                *values,
            )
        )
    print_table(rows)
    _warn_if_at_chance(ranking[0].metrics, "the best variant")
    print_message(
        "The best of several scores is optimistic. The score of `auto` includes its own selection.", stderr=True
    )
    print_message("`cytoserve ui` shows the runs, and `cytoserve promote NAME/VERSION` selects one.", stderr=True)


def _warn_if_at_chance(metrics: Mapping[str, float], subject: str) -> None:
    if metrics["auc_low"] <= 0.5:
        print_message(f"The AUC's interval is not above 0.5: this cohort does not show that {subject} beats chance.")
