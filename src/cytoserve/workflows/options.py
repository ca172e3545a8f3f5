"""The options that the Python API and the command line share, and their conversion to typed values.

A Python option has the name of the command's option, with underscores. It accepts the command's text, and also the
natural Python value: a list for `A,B`, and a dictionary for a repeated `KEY=VALUE`.
"""

import difflib
import inspect
import os
import re
from annotationlib import Format, type_repr
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeAliasType, TypedDict, Union, cast, get_args, get_origin

import pydantic
from annotated_types import Ge, Interval

from cytoserve.data.channels import AliasAssignments, parse_aliases
from cytoserve.data.manifest.columns import ROLES
from cytoserve.data.manifest.reading import ManifestOptions
from cytoserve.errors import InputError, format_option

if TYPE_CHECKING:
    from cytoserve.data.sample import Spillover
    from cytoserve.training.cohort.options import CohortOptions, TrainingOptions

type Names = str | Sequence[str]
type Assignments = str | Sequence[str] | Mapping[str, Any]


class ManifestArguments(TypedDict, total=False):
    """Options that describe a manifest.

    Attributes:
        file: The column of paths or sample ids.
        sample: Another name for `file`.
        subject: The column of subjects, or `file` if each file is its own subject.
        column: The column of `case`, `tube`, `visit` or `batch`, by role. `none` ignores a role.
        files: The samples' directory. It defaults to the manifest's, or to the working directory for a DataFrame.
        sheet: The manifest's sheet in a workbook.
        compensated: Whether the files' values are compensated already.
    """

    file: str
    sample: str
    subject: str
    column: Assignments
    files: str | Path
    sheet: str
    compensated: bool


class LabelArguments(ManifestArguments, total=False):
    """Options that describe a labelled manifest.

    Attributes:
        label: The column of labels.
        burden: The column of burdens, or `none`.
        burden_unit: The unit of burdens that have no percent sign.
    """

    label: str
    burden: str
    burden_unit: Literal["fraction", "percent"]


class CohortArguments(LabelArguments, total=False):
    """Options that describe a training cohort.

    Attributes:
        positive: The label of the diseased class.
        burden_tube: The tube whose burden is the case's.
        covariates: The columns that the model may use.
        markers: The markers to use, or a file that lists them.
        alias: Other spellings of a marker, by marker.
        transform: `none`, `arcsinh:COFACTOR` or `logicle` for all markers, or a transform by marker.
        compensation: `file` for each file's own matrix, `none`, or the path of a matrix.
        clean: The events to exclude: any of `time`, `margins` and `doublets`.
        gate: The ranges of the cells to keep, such as `CD45>1000`.
        cell_type: The column of cell types, in `obs` or in a cell table.
        matrix: The matrix of an AnnData: `X`, `raw`, a layer or an `obsm` embedding.
        genes: The number of variable genes to keep, 2,000 by default, or 0 if the features are not genes.
    """

    positive: str | bool | int | float
    burden_tube: str | int
    covariates: Names
    markers: Names | Path
    alias: Assignments
    transform: Assignments
    compensation: str | Path
    clean: Names
    gate: Names
    cell_type: str
    matrix: str
    genes: Annotated[int, Ge(0)]


class TrainingArguments(CohortArguments, total=False):
    """Options of cross-validation and fitting.

    Attributes:
        folds: The number of folds, 5 by default. 0 skips cross-validation and calibration.
        repeats: The number of times to cross-validate, with new folds.
        seed: The seed of the folds and the fits.
        max_cells: The number of each sample's cells that a fit sees, 20,000 by default.
        jobs: The number of concurrent fits. It defaults to one for each core.
        trials: The number of settings for Optuna to try inside each fold.
        hold_out_batches: Whether each fold holds out whole batches.
        recipe: A YAML file of the variant's settings.
        set: The variant's settings, by name. They override the recipe's.
        ray: The address of a Ray cluster, `auto` or `local`.
    """

    folds: Annotated[int, Ge(0)]
    repeats: Annotated[int, Ge(1)]
    seed: Annotated[int, Interval(ge=0, le=2**31)]
    max_cells: Annotated[int, Ge(1)]
    jobs: Annotated[int, Ge(1)]
    trials: Annotated[int, Ge(0)]
    hold_out_batches: bool
    recipe: str | Path
    set: Assignments
    ray: str


def validate_arguments[T: ManifestArguments](
    arguments: T, schema: type[T], function: Callable[..., object] | None = None
) -> T:
    """Return `arguments` without those that are None, converted to the types in `schema`.

    The remedy for an unknown name also suggests the named parameters of `function`.

    Raises:
        InputError: `bad_option`, for an unknown name or an invalid value.
    """
    annotations = schema.__annotations__
    if unknown_names := [name for name in arguments if name not in annotations]:
        known_names = sorted([*annotations, *(_list_parameter_names(function) if function else [])])
        suggestions = difflib.get_close_matches(unknown_names[0], known_names, 1)
        remedy = f"Did you mean {suggestions[0]}?" if suggestions else f"The options are {', '.join(known_names)}."
        raise InputError("bad_option", f"there is no option {unknown_names[0]}. {remedy}")
    values = {name: value for name, value in arguments.items() if value is not None}
    return cast("T", {name: convert_argument(name, value, annotations[name]) for name, value in values.items()})


def convert_argument(name: str, value: Any, annotation: Any) -> Any:
    """Return `value` converted to the type `annotation`, or raise the error `bad_option` for the parameter `name`."""
    if hasattr(value, "tolist"):  # A numpy scalar or array, or a pandas index.
        value = value.tolist()
    elif isinstance(value, os.PathLike):
        value = Path(value)
    try:
        return pydantic.TypeAdapter(annotation).validate_python(value)
    except pydantic.ValidationError as error:
        # A union has one error for each member, and none of them alone describes the accepted types.
        cause = error.errors()[0]["msg"] if error.error_count() == 1 else f"Input should be {_format_type(annotation)}"
        raise InputError("bad_option", f"{format_option(name)} is {value!r:.80}: {cause}.") from None


def _format_type(annotation: Any) -> str:
    """Return `annotation` with its aliases expanded and without module names, as in `str | Sequence[str]`."""
    if isinstance(annotation, TypeAliasType):
        return _format_type(annotation.__value__)
    if get_origin(annotation) is Union:
        return " | ".join(map(_format_type, get_args(annotation)))
    return re.sub(r"\w+\.", "", type_repr(annotation)).replace("NoneType", "None")


def _list_parameter_names(function: Callable[..., object]) -> list[str]:
    parameters = inspect.signature(function, annotation_format=Format.STRING).parameters
    return [name for name, parameter in parameters.items() if parameter.kind is not parameter.VAR_KEYWORD]


def parse_manifest_options(arguments: ManifestArguments, alias: AliasAssignments | None = None) -> ManifestOptions:
    """Convert validated `ManifestArguments` or `LabelArguments`, and the spellings of markers in `alias`."""
    arguments = cast("LabelArguments", arguments)
    columns = {role.lower(): name for role, name in parse_assignments("column", arguments.get("column"))}
    if unknown_roles := columns.keys() - ROLES.keys():
        raise InputError(
            "bad_option",
            f"{format_option('column')} has no role {unknown_roles.pop()}. The roles are {', '.join(ROLES)}.",
        )
    named_columns = {
        "file": arguments.get("file") or arguments.get("sample"),
        "subject": arguments.get("subject"),
        "label": arguments.get("label"),
        "burden": arguments.get("burden"),
    }
    return ManifestOptions(
        columns=columns | {role: name for role, name in named_columns.items() if name},
        files=Path(arguments["files"]) if "files" in arguments else None,
        sheet=arguments.get("sheet"),
        burden_unit=arguments.get("burden_unit"),
        compensated=arguments.get("compensated", False),
        aliases=parse_aliases(alias),
    )


def parse_cohort_options(arguments: CohortArguments) -> CohortOptions:
    """Convert validated `CohortArguments`, and read the marker list and the spillover matrix that they name."""
    from cytoserve.preprocessing.gates import Gate
    from cytoserve.preprocessing.transforms import Transform
    from cytoserve.training.cohort.options import CohortOptions

    transform_texts = (text.rpartition("=") for text in _list_assignments(arguments.get("transform")))
    transforms = {marker.strip(): Transform.parse(kind) for marker, _, kind in transform_texts}
    return CohortOptions(
        **vars(parse_manifest_options(arguments, _list_assignments(arguments.get("alias")))),
        covariates=parse_names(arguments.get("covariates")),
        positive=str(arguments["positive"]) if "positive" in arguments else None,
        markers=_read_markers(arguments["markers"]) if "markers" in arguments else None,
        transform=transforms.pop("", None),
        marker_transforms=transforms,
        compensation=_read_compensation(str(arguments.get("compensation", "file"))),
        burden_tube=str(arguments["burden_tube"]) if "burden_tube" in arguments else None,
        clean=[step.lower() for step in parse_names(arguments.get("clean"))],
        gates=list(dict.fromkeys(map(Gate.parse, _list_assignments(arguments.get("gate"))))),
        cell_type=arguments.get("cell_type"),
        matrix=arguments.get("matrix"),
        genes=arguments.get("genes"),
    )


def parse_training_options(arguments: TrainingArguments, requires_folds: bool = False) -> TrainingOptions:
    """Convert validated `TrainingArguments`. With `requires_folds`, cross-validation cannot be skipped."""
    from cytoserve.training.cohort.options import TrainingOptions

    names = ("folds", "repeats", "seed", "max_cells", "jobs", "trials")
    values: dict[str, Any] = {name: value for name, value in arguments.items() if name in names}
    options = TrainingOptions(**values, by_batch=arguments.get("hold_out_batches", False))
    if requires_folds and options.folds < 2:
        raise InputError("bad_option", f"this needs cross-validation. Set {format_option('folds')} to 2 or more.")
    if options.folds == 1:
        raise InputError("bad_option", f"{format_option('folds')} must be 2 or more, or 0 to skip cross-validation.")
    return options


def read_setting_overrides(arguments: TrainingArguments) -> dict[str, Any]:
    """Return the settings of the `recipe` option, overridden by those of `set`."""
    from cytoserve.training.settings import read_recipe

    overrides = read_recipe(Path(arguments["recipe"])) if "recipe" in arguments else {}
    if isinstance(settings := arguments.get("set"), Mapping):
        return overrides | dict(settings)
    for assignment in _list_assignments(settings):
        key, separator, value = assignment.partition("=")
        if not separator:
            raise InputError("bad_setting", f"{format_option('set', assignment)} needs the form KEY=VALUE.")
        overrides[key.strip().replace("-", "_")] = value.strip()
    return overrides


def parse_names(names: Names | None) -> list[str]:
    """Return the non-empty items of a list, or of comma-separated text."""
    items = names.split(",") if isinstance(names, str) else names or []
    return [item.strip() for item in items if item.strip()]


def parse_assignments(option_name: str, assignments: Assignments | None) -> list[tuple[str, str]]:
    """Return the (key, value) pairs of a `KEY=VALUE` option."""
    parts = (text.partition("=") for text in _list_assignments(assignments))
    pairs = [(key.strip(), value.strip()) for key, _, value in parts]
    if not all(key and value for key, value in pairs):
        raise InputError("bad_option", f"{format_option(option_name)} needs two names with = between them.")
    return pairs


def _list_assignments(assignments: Assignments | None) -> list[str]:
    """Return a repeatable option in the command line's form, with one text for each use."""
    if isinstance(assignments, Mapping):
        return [
            f"{key}={value}"
            for key, values in assignments.items()
            for value in (values if isinstance(values, list | tuple) else [values])
        ]
    return [assignments] if isinstance(assignments, str) else list(assignments or [])


def _read_markers(markers: Names | Path) -> list[str]:
    from cytoserve.data.io.marker_list import read_marker_file

    if isinstance(markers, str):
        has_file_suffix = markers.lower().endswith((".txt", ".csv", ".tsv", ".xlsx"))
        if has_file_suffix or ("," not in markers and Path(markers).is_file()):
            markers = Path(markers)
    if isinstance(markers, Path):
        return read_marker_file(markers)
    if not (marker_names := parse_names(markers)):
        raise InputError(
            "no_markers", f"{format_option('markers')} is empty. Name at least one marker, or omit it for the default."
        )
    return marker_names


def _read_compensation(text: str) -> Literal["file", "none"] | Spillover:
    from cytoserve.data.io.spillover_matrix import read_spillover_matrix

    if text.lower() == "file":
        return "file"
    return "none" if text.lower() == "none" else read_spillover_matrix(Path(text))
