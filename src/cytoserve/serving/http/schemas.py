"""The schemas of queries, JSON bodies and responses. A prediction's schema is `engine.result.ResultRecord`."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, FailFast, Field, model_validator

from cytoserve.data.limits import MAX_CHANNELS
from cytoserve.registry.client import VersionSummary

type Covariates = dict[str, str | int | float | bool | None]


class CaseQuery(BaseModel):
    """The query parameters of every route that takes a case."""

    model_config = ConfigDict(extra="forbid")

    model: str = Field(description="NAME, NAME@ALIAS or NAME/VERSION.")
    case: str | None = Field(None, description="The client's id for the case, returned unchanged.")
    tube: str = Field("", description="The tube of a raw body.")
    visit: str = Field("", description="The visit of a raw body.")
    data_set: int | None = Field(None, ge=1, description="The 1-based data set of an FCS file that has several.")
    covariates: str | None = Field(None, description="A JSON object.")
    compensated: bool = Field(False, description="The values are already compensated.")
    alias: list[str] = Field([], max_length=MAX_CHANNELS, description="MARKER=SPELLING: the files' name for a marker.")


class PredictQuery(CaseQuery):
    """The query parameters of POST /v1/predict."""

    cells: bool = Field(False, description="Include each sample's cell_scores in the JSON.")
    variance: bool = Field(False, description="Include each cell's score and variance, if the model computes one.")


class JsonSample(BaseModel):
    """One sample. Each event has one value per channel."""

    model_config = ConfigDict(extra="forbid")

    channels: Annotated[list[str], FailFast()]
    events: Annotated[list[Annotated[list[float | None], FailFast()]], FailFast()]
    tube: str | None = None
    visit: str | None = None


class JsonCase(BaseModel):
    """One case. With a single sample, that sample's fields may be at the top level instead of in `samples`."""

    model_config = ConfigDict(extra="forbid")

    samples: Annotated[list[JsonSample], FailFast()]
    case: str | None = None
    covariates: Covariates = {}
    diagnostic: Annotated[list[JsonSample], FailFast()] = []

    @model_validator(mode="before")
    @classmethod
    def _wrap_single_sample(cls, data: object) -> object:
        if isinstance(data, dict) and "samples" not in data:
            case_fields = {key: value for key, value in data.items() if key in cls.model_fields}
            sample_fields = {key: value for key, value in data.items() if key not in cls.model_fields}
            return case_fields | {"samples": [sample_fields]}
        return data


class ModelListResponse(BaseModel):
    """All registered model versions."""

    models: list[VersionSummary]


class ErrorDetail(BaseModel):
    """A stable error code, and a message whose wording can change between releases."""

    code: str
    message: str


class ErrorResponse(BaseModel):
    """The body of every error response."""

    error: ErrorDetail
