"""The MLflow pyfunc interface of a model, whose input has one row per sample."""

import base64
import binascii
import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import pandas as pd
from mlflow.exceptions import MlflowException
from mlflow.models import ModelSignature
from mlflow.pyfunc import PythonModel
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema
from mlflow.types.schema import AnyType

from cytoserve.data.case import Case, CaseSample
from cytoserve.data.channels import parse_aliases
from cytoserve.data.io.reading import read_sample
from cytoserve.errors import InputError, Interface, use_interface
from cytoserve.models.card import ModelCard
from cytoserve.registry.client import MODEL_ARTIFACT_NAME
from cytoserve.registry.serialization import load_predictor

IDENTITY_FILE = "identity.json"
LABEL_COLUMNS = ("case", "tube", "visit")
DIAGNOSTIC_COLUMN = "diagnostic"

type _CaseRows = dict[int, dict[str, Any]]
"""The rows of one case, by 1-based row number."""


def build_signature(card: ModelCard) -> ModelSignature:
    """Return the model's signature. `sample` is a file's bytes, so one request can have samples of any length."""
    columns = [ColSpec("binary", "sample"), *(ColSpec("string", name, required=False) for name in LABEL_COLUMNS)]
    if _accepts_diagnostic_column(card):
        columns.append(ColSpec("binary", DIAGNOSTIC_COLUMN, required=False))
    columns += [ColSpec(AnyType(), covariate.name) for covariate in card.covariates]
    parameters = [ParamSpec(name, "boolean", default=False) for name in ("cells", "compensated", "variance")]
    parameters.append(ParamSpec("alias", "string", default=[], shape=(-1,)))
    return ModelSignature(Schema(columns), params=ParamSchema(parameters))


class CytoserveModel(PythonModel):  # type: ignore[misc]
    """The pyfunc model. Logged models import it by this path."""

    _skip_type_hint_validation = True

    def load_context(self, context: Any) -> None:
        """Load and verify the predictor from the model's artifacts."""
        directory = Path(context.artifacts[MODEL_ARTIFACT_NAME])
        identity = json.loads((directory / IDENTITY_FILE).read_bytes())
        self._predictor = load_predictor(directory, None, identity.get("name"), identity.get("version"))

    def predict(self, context: Any, model_input: pd.DataFrame, params: dict[str, Any] | None = None) -> list[Any]:
        """Predict each case in `model_input`.

        Args:
            context: Unused.
            model_input: The columns `sample`, optionally `case`, `tube`, `visit` and `diagnostic`, and the model's
                covariates.
            params: The boolean options `cells`, `compensated` and `variance`, and `alias`, which is a list of
                `MARKER=SPELLING`.

        Returns:
            One `Result.to_dict` per case, in the order of each case's first row.

        Raises:
            MlflowException: The input is invalid. The message starts with the error code.
        """
        params = params or {}
        variance = params.get("variance", False)
        compensated = params.get("compensated", False)
        card = self._predictor.card
        try:
            with use_interface(Interface.MLFLOW):
                aliases = parse_aliases(params.get("alias"))
                cases = (_build_case(card, rows, compensated) for rows in self._group_rows(model_input))
                results = [
                    self._predictor.predict_case(case.add_aliases(aliases), sha256=True, variance=variance)
                    for case in cases
                ]
        except InputError as error:
            raise MlflowException.invalid_parameter_value(f"{error.code}: {error.message}") from None
        return [result.to_dict(params.get("cells", False) or variance) for result in results]

    def _group_rows(self, model_input: pd.DataFrame) -> list[_CaseRows]:
        """Group rows by `case`. Rows without it are separate cases for a one-sample model, and otherwise one case."""
        card = self._predictor.card
        is_single_sample_model = len(card.tubes) == 1 and not card.visits
        rows_by_case: defaultdict[object, _CaseRows] = defaultdict(dict)
        for row_number, values in enumerate(model_input.to_numpy(object, na_value=None).tolist(), 1):
            row = dict(zip(model_input.columns, values, strict=True))
            case_key = row.get("case") or (row_number if is_single_sample_model else None)
            rows_by_case[case_key][row_number] = row
        return list(rows_by_case.values())


def _accepts_diagnostic_column(card: ModelCard) -> bool:
    """Return False only if a covariate has that name.

    A model without limits declares the column too, so that it rejects it. MLflow drops an undeclared column.
    """
    return all(covariate.name != DIAGNOSTIC_COLUMN for covariate in card.covariates)


def _build_case(card: ModelCard, rows: _CaseRows, compensated: bool) -> Case:
    samples = []
    for row_number, row in rows.items():
        content = _decode_sample_bytes(row["sample"], "sample")
        sample = read_sample(content, f"row {row_number}", compensated=compensated)
        samples.append(CaseSample(sample, row.get("tube"), row.get("visit")))
    reserved_columns, diagnostic = ["sample", *LABEL_COLUMNS], []
    if _accepts_diagnostic_column(card):
        reserved_columns.append(DIAGNOSTIC_COLUMN)
        diagnostic = _read_diagnostic_samples(rows, compensated)
    first_row = next(iter(rows.values()))
    covariates = {name: value for name, value in first_row.items() if name not in reserved_columns}
    return Case(samples, first_row.get("case"), covariates, diagnostic)


def _read_diagnostic_samples(rows: _CaseRows, compensated: bool) -> list[CaseSample]:
    """Return the distinct diagnostic samples of `rows`. A null or empty value means that the row has none."""
    row_numbers = {
        (content, row.get("tube")): row_number
        for row_number, row in rows.items()
        if row.get(DIAGNOSTIC_COLUMN) is not None
        if (content := _decode_sample_bytes(row[DIAGNOSTIC_COLUMN], DIAGNOSTIC_COLUMN))
    }
    return [
        CaseSample(read_sample(content, f"diagnostic sample of row {row_number}", compensated=compensated), tube)
        for (content, tube), row_number in row_numbers.items()
    ]


def _decode_sample_bytes(value: object, column: str) -> bytes:
    """Return `value` as file content, never as a path. MLflow decodes base64 for `dataframe_records`, not `inputs`."""
    if not isinstance(value, bytes | bytearray | str):
        raise InputError("bad_request", f"The `{column}` column must contain each file's bytes.")
    try:
        return base64.b64decode(value, validate=True)
    except binascii.Error, ValueError:
        return value.encode() if isinstance(value, str) else bytes(value)
