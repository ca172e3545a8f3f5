"""Conversion of a request's body and query to a case. No request value is interpreted as a path or a URL."""

import numpy as np
import pydantic

from cytoserve.data.case import Case, CaseSample
from cytoserve.data.channels import parse_aliases
from cytoserve.data.events import RowEvents
from cytoserve.data.io.reading import read_sample
from cytoserve.data.limits import check_size
from cytoserve.data.memory import reserve_memory
from cytoserve.data.sample import Aliases, Channel, Sample
from cytoserve.errors import InputError, prefix_errors
from cytoserve.serving.http.schemas import CaseQuery, Covariates, JsonCase, JsonSample
from cytoserve.serving.http.uploads import RequestBody, UploadedFile

UNLABELLED_FIELDS = ("file", "files", "sample", "samples")
"""Form field names that are not read as `TUBE@VISIT`."""
DIAGNOSTIC_FIELD = "diagnostic"
"""The form field of a diagnostic sample, optionally followed by `:TUBE`."""
BYTES_PER_JSON_VALUE = 64
"""The memory of one number during parsing, as a Python object and in the parser's tree."""
_COVARIATES_ADAPTER: pydantic.TypeAdapter[Covariates] = pydantic.TypeAdapter(Covariates)


def parse_case(body: RequestBody, query: CaseQuery) -> Case:
    """Return the case in `body`. The case id and covariates in `query` override those in the body.

    Raises:
        InputError: A file, the JSON or the covariates are invalid.
    """
    aliases = parse_aliases(query.alias)
    if body.is_json:
        json_case = _parse_json_case(bytes(body.files[0].content))
        samples = [
            _convert_json_sample(json_sample, f"sample {sample_number}", query.compensated, aliases)
            for sample_number, json_sample in enumerate(json_case.samples, 1)
        ]
        diagnostic = [
            _convert_json_sample(json_sample, f"diagnostic sample {sample_number}", query.compensated, aliases)
            for sample_number, json_sample in enumerate(json_case.diagnostic, 1)
        ]
        case_id = json_case.case
        covariates = json_case.covariates
    else:
        samples = [_read_uploaded_sample(file, query, aliases) for file in body.files if not is_diagnostic_file(file)]
        diagnostic = [_read_uploaded_sample(file, query, aliases) for file in body.files if is_diagnostic_file(file)]
        text_fields = {name: value.decode(errors="replace") for name, value in body.text_fields.items()}
        case_id = text_fields.get("case")
        covariates = _parse_covariates(text_fields.get("covariates"))
    return Case(samples, query.case or case_id, covariates | _parse_covariates(query.covariates), diagnostic)


def is_diagnostic_file(file: UploadedFile) -> bool:
    """Return True if the form field of `file` is `diagnostic` or `diagnostic:TUBE`."""
    return (file.field_name or "").partition(":")[0].strip().lower() == DIAGNOSTIC_FIELD


def _read_uploaded_sample(file: UploadedFile, query: CaseQuery, aliases: Aliases) -> CaseSample:
    if file.field_name is None or file.field_name.lower() in UNLABELLED_FIELDS:
        label = f"{query.tube}@{query.visit}"
    elif is_diagnostic_file(file):
        label = file.field_name.partition(":")[2]
    else:
        label = file.field_name
    sample = read_sample(file.content, file.filename, query.data_set, compensated=query.compensated, aliases=aliases)
    if sample.data_set == 1:
        vars(sample)["sha256"] = file.compute_sha256()  # Sets the cached property, which would hash the file again.
    return CaseSample.from_label(sample, label)


def _parse_covariates(text: str | None) -> Covariates:
    try:
        return _COVARIATES_ADAPTER.validate_json(text or "{}")
    except pydantic.ValidationError:
        raise InputError(
            "bad_request", '`covariates` must be a JSON object, such as {"age": 61, "sex": "f"}.'
        ) from None


def _parse_json_case(content: bytes) -> JsonCase:
    reserve_memory(BYTES_PER_JSON_VALUE * content.count(b","))
    try:
        return JsonCase.model_validate_json(content)
    except pydantic.ValidationError as error:
        detail = error.errors(include_input=False)[0]
        location = ".".join(map(str, detail["loc"])) or "the top level"
        raise InputError("bad_request", f"The JSON body is invalid at {location}: {detail['msg']}.") from None


def _convert_json_sample(json_sample: JsonSample, name: str, compensated: bool, aliases: Aliases) -> CaseSample:
    channel_count = len(json_sample.channels)
    with prefix_errors(name):
        check_size(len(json_sample.events), channel_count)
        if any(len(event) != channel_count for event in json_sample.events):
            raise InputError("bad_request", f"each event must have {channel_count} values, one per channel.")
        events = RowEvents(np.array(json_sample.events, np.float64))
        sample = Sample(name, list(map(Channel.from_header, json_sample.channels)), events, compensated=compensated)
    return CaseSample(sample.add_aliases(aliases), json_sample.tube, json_sample.visit)
