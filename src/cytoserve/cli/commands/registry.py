"""`cytoserve models`, `promote`, `rollback` and `history`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from cytoserve.cli.options import JsonOption, LabelOptionGroup, MarkerAliasOption, add_options
from cytoserve.cli.output import format_with_interval, print_message, print_table

if TYPE_CHECKING:
    from cytoserve.registry.promotion import Promotion
    from cytoserve.workflows.promotion import PromotionResult

AliasOption = Annotated[str, typer.Option(help="The alias to move.")]
ByOption = Annotated[str | None, typer.Option(metavar="WHO", help="The name to record. By default, the login name.")]
NameArgument = Annotated[str, typer.Argument(help="A registered name.")]
COMPARED_METRICS = (
    "auc",
    "average_precision",
    "recall",
    "specificity",
    "withheld",
    "brier",
    "burden_error",
    "burden_correlation",
)


def models(as_json: JsonOption = False) -> None:
    """List the registered versions."""
    from cytoserve.registry.client import Registry

    listings = Registry().list_versions()
    if as_json:
        print(json.dumps({"models": [asdict(listing) for listing in listings]}))
    elif not listings:
        print_message("No model is registered yet. `cytoserve train` registers one.")
    else:
        rows = [("model", "variant", "AUC", "aliases")]
        for listing in listings:
            auc = "" if listing.auc is None else f"{listing.auc:.3f}"
            rows.append((f"{listing.name}/{listing.version}", listing.variant, auc, ", ".join(listing.aliases)))
        print_table(rows)


@add_options(LabelOptionGroup)
def promote(
    model: Annotated[str, typer.Argument(metavar="NAME/VERSION")],
    alias: AliasOption = "champion",
    manifest: Annotated[Path | None, typer.Option(metavar="FILE", help="Locked cases to compare both on.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the comparison, and move nothing.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Promote even if it is significantly worse there.")] = False,
    by: ByOption = None,
    marker_alias: MarkerAliasOption = None,
    **options: Any,
) -> None:
    """Make a version its name's champion, which is what the bare name means, or give it another alias."""
    from cytoserve.workflows import promotion

    try:
        result = promotion.promote(
            model,
            alias=alias,
            manifest=manifest,
            dry_run=dry_run,
            force=force,
            by=by,
            marker_alias=marker_alias,
            **options,
        )
    except promotion.WorseModelError as error:
        _print_comparison(error.result)
        raise
    _print_comparison(result)
    statement = f"{result.name}/{result.version} is the {result.alias} of {result.name}"
    if result.promoted:
        print_message(f"{statement}.")
    elif result.previous_version == result.version:
        print_message(f"{statement} already.")


def rollback(name: NameArgument, alias: AliasOption = "champion", by: ByOption = None) -> None:
    """Return an alias to the version that had it before."""
    from cytoserve.workflows import promotion

    result = promotion.rollback(name, alias=alias, by=by)
    print_message(
        f"{name}/{result.version} is the {result.alias} of {name} again, in place of {name}/{result.previous_version}."
    )


def history(name: NameArgument, as_json: JsonOption = False) -> None:
    """Show who moved a name's aliases, and when."""
    from cytoserve.registry import promotion
    from cytoserve.registry.client import Registry

    registry = Registry()
    records = promotion.list_promotions(registry, registry.resolve_version(name).name)
    if as_json:
        print(json.dumps({"promotions": [asdict(record) for record in records]}))
    elif records:
        rows = [
            (record.time, record.by, record.alias, record.replaced or "", record.version, _format_reason(record))
            for record in records
        ]
        print_table([("time", "by", "alias", "from", "to", ""), *rows])
    else:
        print_message("No promotion is recorded. A name's first version is its champion without one.")


def _format_reason(record: Promotion) -> str:
    if record.evidence:
        return "AUC {auc:.3f} against {champion_auc:.3f}, on {cases:.0f} locked cases".format(**record.evidence)
    return "rollback" if record.rollback else ""


def _print_comparison(result: PromotionResult) -> None:
    if (comparison := result.comparison) is None:
        return
    incumbent_alias = "champion" if result.previous_version is None else result.alias
    rows = [("", f"version {result.version}", f"{incumbent_alias} ({result.incumbent_version})", "difference")]
    for name in COMPARED_METRICS:
        if name in comparison.differences:
            number_format = ".5f" if name == "burden_error" else ".3f"
            challenger, incumbent = (
                format(values[name], number_format) for values in (comparison.challenger, comparison.incumbent)
            )
            rows.append(
                (name, challenger, incumbent, format_with_interval(comparison.differences, name, f"+{number_format}"))
            )
    print_table(rows)
