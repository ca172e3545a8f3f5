"""The options that several commands share. Each attribute is the keyword of the same name in `workflows.options`."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

from cytoserve.errors import InputError
from cytoserve.models.variants import VARIANTS

if TYPE_CHECKING:
    from cytoserve.engine.predictor import Predictor
    from cytoserve.workflows.cases import CaseList

JsonOption = Annotated[bool, Option("--json", help="Print JSON alone on standard output.")]
ModelArgument = Annotated[str, Argument(help="NAME, NAME@ALIAS or NAME/VERSION.")]
CohortArgument = Annotated[
    Path, Argument(help="A CSV, TSV or xlsx manifest with a row for each file, or an h5ad file.")
]
VariantOption = Annotated[str, Option(metavar="VARIANT", help=f"One of {', '.join(VARIANTS)}.")]
RayOption = Annotated[str | None, Option(metavar="ADDRESS", help="Run on this Ray cluster, or `auto` or `local`.")]
MarkerAliasOption = Annotated[list[str] | None, Option(metavar="MARKER=SPELLING", help="Another name for a marker.")]
FoldsOption = Annotated[int, Option(min=0, help="0 skips cross-validation and calibration.")]
OofOption = Annotated[Path | None, Option(metavar="FILE", help="Write the out-of-fold predictions, as CSV or xlsx.")]


class ManifestOptionGroup:
    """The options of `ManifestArguments`."""

    file: Annotated[
        str | None, Option("--file", "--sample", metavar="COLUMN", help="The column of paths or sample ids.")
    ] = None
    subject: Annotated[
        str | None, Option(metavar="COLUMN", help="The column of subjects, or `file` if each file is its own.")
    ] = None
    column: Annotated[
        list[str] | None,
        Option(metavar="ROLE=COLUMN", help="The column of case, tube, visit, batch or diagnostic_file, or `none`."),
    ] = None
    files: Annotated[Path | None, Option(metavar="DIR", help="The samples' directory. By default, the manifest's.")] = (
        None
    )
    sheet: Annotated[str | None, Option(metavar="NAME", help="The manifest's sheet in a workbook.")] = None
    compensated: Annotated[bool, Option("--compensated", help="The files' values are compensated already.")] = False


class CaseOptionGroup(ManifestOptionGroup):
    """The options that select the cases to predict."""

    paths: Annotated[
        list[Path] | None,
        Argument(metavar="[FILES]...", help="Files or directories: a case for each file.", show_default=False),
    ] = None
    manifest: Annotated[Path | None, Option(metavar="FILE", help="For cases of several files, or an h5ad cohort.")] = (
        None
    )
    covariate: Annotated[list[str] | None, Option(metavar="NAME=VALUE", help="A covariate of the files' cases.")] = None
    diagnostic: Annotated[
        list[str] | None,
        Option(metavar="[TUBE=]FILE", help="The patient's own sample from diagnosis. Repeat it for several tubes."),
    ] = None
    alias: MarkerAliasOption = None


class LabelOptionGroup(ManifestOptionGroup):
    """The options of `LabelArguments`."""

    label: Annotated[str | None, Option(metavar="COLUMN", help="The column of labels.")] = None
    burden: Annotated[str | None, Option(metavar="COLUMN", help="The column of burdens, or `none`.")] = None
    burden_unit: Annotated[
        Literal["fraction", "percent"] | None, Option(help="The unit of burdens that have no percent sign.")
    ] = None


class CohortOptionGroup(LabelOptionGroup):
    """The options of `CohortArguments`."""

    positive: Annotated[str | None, Option(metavar="LABEL", help="The label of the diseased class.")] = None
    burden_tube: Annotated[str | None, Option(help="The tube whose burden is the case's.")] = None
    covariates: Annotated[str | None, Option(metavar="A,B", help="Columns that the model may use.")] = None
    markers: Annotated[
        str | None, Option(metavar="A,B|FILE", help="The markers to use, or a file with one on each line.")
    ] = None
    alias: MarkerAliasOption = None
    transform: Annotated[
        list[str] | None,
        Option(metavar="[MARKER=]KIND", help="none, arcsinh:COFACTOR or logicle. Repeat it for single markers."),
    ] = None
    compensation: Annotated[
        str, Option(metavar="file|none|FILE", help="Each file's own matrix, none, or the one in a table or FCS file.")
    ] = "file"
    clean: Annotated[str | None, Option(metavar="STEPS", help="Events to exclude: any of time,margins,doublets.")] = (
        None
    )
    gate: Annotated[list[str] | None, Option(metavar="RANGE", help="Keep only cells such as 'CD45>1000'.")] = None
    cell_type: Annotated[
        str | None, Option(metavar="COLUMN", help="The column of cell types, in obs or a cell table.")
    ] = None
    matrix: Annotated[
        str | None, Option(metavar="NAME", help="Of an h5ad file: X, raw, a layer or an obsm embedding.")
    ] = None
    genes: Annotated[
        int | None, Option(min=0, help="Variable genes to keep: 2000 by default, or 0 if these are not genes.")
    ] = None


class TrainingOptionGroup(CohortOptionGroup):
    """The options of `TrainingArguments`."""

    folds: FoldsOption = 5
    repeats: Annotated[int, Option(min=1, help="Times to cross-validate, with new folds.")] = 1
    seed: Annotated[int, Option(min=0, max=2**31, help="The seed of the folds and the fits.")] = 0
    max_cells: Annotated[int, Option(min=1, help="Cells of each sample that a fit sees.")] = 20_000
    jobs: Annotated[int | None, Option(min=1, help="Concurrent fits. By default, one for each core.")] = None
    trials: Annotated[int, Option(min=0, help="Settings for Optuna to try inside each fold.")] = 0
    hold_out_batches: Annotated[bool, Option("--hold-out-batches", help="Make each fold of whole batches.")] = False
    recipe: Annotated[Path | None, Option(metavar="FILE", help="The variant's settings, as YAML.")] = None
    set: Annotated[list[str] | None, Option(metavar="KEY=VALUE", help="One setting.")] = None
    ray: RayOption = None


def add_options(group: type) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Return a decorator that shows typer the attributes of `group` in place of a command's `**options`."""

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        keyword_only = inspect.Parameter.KEYWORD_ONLY
        *command_parameters, _ = inspect.signature(command).parameters.values()
        parameters = [parameter.replace(kind=keyword_only) for parameter in command_parameters] + [
            inspect.Parameter(name, keyword_only, default=getattr(group, name), annotation=annotation)
            for base in reversed(group.__mro__)
            for name, annotation in inspect.get_annotations(base).items()
        ]

        @functools.wraps(command)
        def run_command(**values: Any) -> None:
            command(**values)

        run_command.__dict__["__signature__"] = inspect.Signature(parameters)
        run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run_command

    return decorate


def load_model_and_cases(
    model: str,
    paths: list[Path] | None,
    manifest: Path | None,
    covariate: list[str] | None,
    diagnostic: list[str] | None,
    alias: list[str] | None,
    **options: Any,
) -> tuple[Predictor, CaseList]:
    """Load `model`, and find the cases that the values of a `CaseOptionGroup` select."""
    if bool(paths) == (manifest is not None):
        raise InputError("bad_option", "pass either files or --manifest.")
    if manifest is not None and covariate:
        raise InputError("bad_option", "with --manifest, covariates are its columns. Omit --covariate.")
    from cytoserve.cli.output import ConsoleReporter
    from cytoserve.data.channels import parse_aliases
    from cytoserve.workflows.cases import CaseList
    from cytoserve.workflows.loading import load
    from cytoserve.workflows.options import parse_assignments, parse_manifest_options

    arguments: Any = {name: value for name, value in options.items() if value is not None}
    manifest_options, covariates = parse_manifest_options(arguments), dict(parse_assignments("covariate", covariate))
    predictor = load(model)
    if manifest is not None:
        cases = CaseList.from_manifest(manifest, manifest_options, predictor.card)
    else:
        cases = CaseList.from_paths(paths or [], covariates, manifest_options.compensated, ConsoleReporter())
    if diagnostic:
        cases = cases.add_diagnostic(diagnostic, manifest_options.compensated)
    return predictor, cases.add_aliases(parse_aliases(alias))
