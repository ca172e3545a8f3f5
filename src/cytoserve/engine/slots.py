"""Assigns each sample of a case to one of the model's tubes and visits."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from cytoserve.data.case import Case, CaseSample
from cytoserve.data.channels import match_markers
from cytoserve.data.sample import Sample
from cytoserve.errors import InputError, prefix_errors, select_remedy
from cytoserve.models.card import ModelSpec


@dataclass(frozen=True, order=True)
class Slot:
    """A tube index and a visit index of a model."""

    tube: int
    visit: int


def assign_slots(spec: ModelSpec, case: Case) -> dict[Slot, CaseSample]:
    """Return the case's samples by slot, in slot order. A sample without a tube name is matched by its markers.

    Raises:
        InputError: `duplicate_sample`, `missing_tube`, `unknown_tube`, `unknown_visit` or `missing_markers`.
    """
    slots: dict[Slot, CaseSample] = {}
    for case_sample in case.samples:
        with prefix_errors(case_sample.sample.name):
            slot = Slot(_find_tube_index(spec, case_sample), _find_visit_index(spec, case_sample))
            if slot in slots:
                raise InputError(
                    "duplicate_sample",
                    f"this and {slots[slot].sample.name} are the same tube of one case. Send them as separate cases.",
                )
        slots[slot] = case_sample
    filled_tubes = {slot.tube for slot in slots}
    if missing_tubes := [str(tube.name) for index, tube in enumerate(spec.tubes) if index not in filled_tubes]:
        if len(spec.tubes) == 1:
            raise InputError("missing_tube", "the case has no sample. Send one file.")
        remedy = select_remedy(
            python="Pass a list of the case's files, or a dictionary of them by tube",
            cli="List the case's files in a table, and pass it with --manifest",
            http="Send the case's files in one multipart request",
            mlflow="Send a row for each tube, with the same `case`",
        )
        raise InputError(
            "missing_tube",
            f"the case lacks tube {', '.join(missing_tubes)}. This model needs {_join_tube_names(spec)}. {remedy}.",
        )
    return dict(sorted(slots.items()))


def assign_diagnostic_tubes(spec: ModelSpec, samples: Sequence[CaseSample]) -> dict[int, Sample]:
    """Return a patient's diagnostic `samples` by tube index. Unlike a case, they need not cover every tube."""
    tubes: dict[int, Sample] = {}
    for case_sample in samples:
        with prefix_errors(case_sample.sample.name):
            first = tubes.setdefault(_find_tube_index(spec, case_sample), case_sample.sample)
            if first is not case_sample.sample:
                raise InputError(
                    "duplicate_sample", f"this and {first.name} are diagnostic samples of the same tube. Send one."
                )
    return tubes


def list_missing_visits(spec: ModelSpec, filled_slots: Collection[Slot]) -> list[str]:
    """Return the name of each visit that has no sample, and `TUBE@VISIT` if a visit lacks only some tubes."""
    missing_names = []
    for visit_index, visit in enumerate(spec.visits):
        missing_tubes = [
            f"{tube.name}@{visit}"
            for tube_index, tube in enumerate(spec.tubes)
            if Slot(tube_index, visit_index) not in filled_slots
        ]
        missing_names += [visit] if len(missing_tubes) == len(spec.tubes) else missing_tubes
    return missing_names


def _find_tube_index(spec: ModelSpec, case_sample: CaseSample) -> int:
    names = [tube.name and tube.name.casefold() for tube in spec.tubes]
    if names == [None] or (case_sample.tube is None and len(names) == 1):
        return 0
    if case_sample.tube is not None:
        if case_sample.tube.casefold() not in names:
            raise InputError(
                "unknown_tube", f"the model has no tube {case_sample.tube}. Its tubes are {_join_tube_names(spec)}."
            )
        return names.index(case_sample.tube.casefold())
    matches, mismatches = [], []
    for index, tube in enumerate(spec.tubes):
        try:
            match_markers(tube.panel.markers, case_sample.sample.channels)
            matches.append(index)
        except InputError as error:
            mismatches.append(f"As {tube.name}, {error.message}")
    if not matches:
        raise InputError("missing_markers", f"it matches none of the model's tubes. {' '.join(mismatches)}")
    if len(matches) > 1:
        raise InputError(
            "unknown_tube", f"its markers match several of the tubes {_join_tube_names(spec)}. Name its tube."
        )
    return matches[0]


def _find_visit_index(spec: ModelSpec, case_sample: CaseSample) -> int:
    visits = [visit.casefold() for visit in spec.visits]
    if not visits or (case_sample.visit is None and len(visits) == 1):
        return 0
    if case_sample.visit is None or case_sample.visit.casefold() not in visits:
        cause = "it needs a visit" if case_sample.visit is None else f"the model has no visit {case_sample.visit}"
        raise InputError("unknown_visit", f"{cause}. The model's visits are {', '.join(spec.visits)}.")
    return visits.index(case_sample.visit.casefold())


def _join_tube_names(spec: ModelSpec) -> str:
    return ", ".join(str(tube.name) for tube in spec.tubes)
