"""Reads and validates all samples of a manifest before training starts."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

import numpy as np

from cytoserve.data.arrays import Floats, Integers
from cytoserve.data.case import Case
from cytoserve.data.manifest.cases import (
    RowGroup,
    group_cases,
    is_label_determined_by_visit,
    is_longitudinal,
    read_case,
)
from cytoserve.data.manifest.classes import assign_classes
from cytoserve.data.manifest.reading import Manifest, ManifestSource, Row, read_manifest
from cytoserve.data.manifest.values import make_text_key
from cytoserve.data.manifest.visits import order_cohort_visits
from cytoserve.data.memory_mapping import map_sample_to_disk
from cytoserve.data.sample import Sample
from cytoserve.errors import InputError, format_option, prefix_errors, raise_if_errors
from cytoserve.models.variants import BurdenMode, Variant, VisitMode
from cytoserve.preprocessing.covariates import find_covariate_errors
from cytoserve.training.cohort.checks import (
    check_burden_tube,
    find_burden_errors,
    find_missing_tubes,
)
from cytoserve.training.cohort.options import CohortOptions
from cytoserve.training.cohort.panel_planning import TubePlan, plan_tube


@dataclass(frozen=True)
class LabelledCase:
    """A training case.

    Attributes:
        case: The samples and covariates.
        subject: The subject's name.
        label: The index in `Cohort.classes`.
        burdens: The burden of each sample of `case`, or None for each if burdens are not used.
        batches: The batches of the samples.
    """

    case: Case
    subject: str
    label: int
    burdens: list[float | None]
    batches: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Cohort:
    """A validated training cohort.

    Attributes:
        cases: The cases, in manifest order.
        classes: The class names, with the positive class last if there are two.
        tubes: The preprocessing plan of each tube.
        visits: The visits in chronological order, or empty if each visit is a separate case.
        covariates: The names of the covariates.
        burden_tube: The index in `tubes` of the tube that measures the burden.
        cell_labels: Each event's label, 0 or 1, by sample name.
        sample_batches: The batch by sample name, for the samples that have one.
        visits_leak_label: Whether a longitudinal grouping was requested but not used, because no visit occurs in two
            classes.
    """

    cases: list[LabelledCase]
    classes: list[str]
    tubes: list[TubePlan]
    visits: list[str]
    covariates: list[str]
    burden_tube: int
    cell_labels: dict[str, Floats] = field(default_factory=dict)
    sample_batches: dict[str, str] = field(default_factory=dict)
    visits_leak_label: bool = False

    @property
    def labels(self) -> Integers:
        """The class index of each case."""
        return np.array([labelled_case.label for labelled_case in self.cases])

    @property
    def subjects(self) -> Integers:
        """The subject index of each case."""
        return np.unique([labelled_case.subject for labelled_case in self.cases], return_inverse=True)[1]

    @property
    def has_burdens(self) -> bool:
        return None not in self.cases[0].burdens and not self.visits

    @property
    def sample_hashes(self) -> list[str]:
        """The sorted, distinct `events_sha256` of the samples."""
        case_samples = (case_sample for labelled_case in self.cases for case_sample in labelled_case.case.samples)
        return sorted({case_sample.sample.events_sha256 for case_sample in case_samples})

    @property
    def fingerprint(self) -> str:
        """A digest of the data that is invariant to file names, subject names and row order."""
        records_by_subject = defaultdict(list)
        for labelled_case in self.cases:
            records_by_subject[labelled_case.subject].append(self._serialise_case(labelled_case))
        return hashlib.sha256(json.dumps(sorted(map(sorted, records_by_subject.values()))).encode()).hexdigest()

    def _serialise_case(self, labelled_case: LabelledCase) -> str:
        case = labelled_case.case
        records = sorted(
            json.dumps([case_sample.sample.sha256, case_sample.tube, case_sample.visit, burden])
            for case_sample, burden in zip(case.samples, labelled_case.burdens, strict=True)
        )
        cell_labels = (self.cell_labels.get(case_sample.sample.name) for case_sample in case.samples)
        records += sorted(hashlib.sha256(labels.tobytes()).hexdigest() for labels in cell_labels if labels is not None)
        return json.dumps([self.classes[labelled_case.label], dict(case.covariates), records], sort_keys=True)


@dataclass(frozen=True)
class CohortValidation:
    """The result of validating a cohort.

    Attributes:
        rows: The manifest's rows.
        samples: The readable samples, by `Row.line`.
        errors: Every error found.
        cohort: The cohort, or None if there are errors.
    """

    rows: list[Row]
    samples: dict[int, Sample]
    errors: list[InputError]
    cohort: Cohort | None

    def require_cohort(self) -> Cohort:
        """Return the cohort, or raise one `InputError` that lists all errors (`bad_cohort` if their codes differ)."""
        codes = {error.code for error in self.errors}
        messages = [error.message.replace("\n", "\n  ") for error in self.errors]
        code = codes.pop() if len(codes) == 1 else "bad_cohort"
        raise_if_errors(code, "Cohort validation failed with {errors}:", messages)
        assert self.cohort is not None
        return self.cohort


def load_cohort(
    source: ManifestSource, variant: Variant | None, options: CohortOptions, visit_mode: VisitMode | None = None
) -> Cohort:
    """Read and validate a cohort. The other arguments are those of `validate_cohort`.

    Raises:
        InputError: Listing every error in the manifest and its samples.
    """
    manifest = read_manifest(source, options, options.covariates)
    with prefix_errors(manifest.name):
        return validate_cohort(manifest, variant, options, visit_mode=visit_mode).require_cohort()


def make_sample_reader(manifest: Manifest) -> Callable[[Path], Sample]:
    """Return a function that reads each sample of `manifest` once, and caches it in a mapped file."""
    return cache(lambda file: map_sample_to_disk(manifest.read_sample(file)))


def validate_cohort(
    manifest: Manifest,
    variant: Variant | None,
    options: CohortOptions,
    read_sample: Callable[[Path], Sample] | None = None,
    visit_mode: VisitMode | None = None,
) -> CohortValidation:
    """Run every check on `manifest` and its samples, and collect all errors instead of raising the first.

    Args:
        manifest: A manifest that was read with `options`.
        variant: The variant to train, or None to check only what every variant requires.
        options: The user's options.
        read_sample: The result of `make_sample_reader`, to reuse samples between calls.
        visit_mode: Overrides the variant's grouping of visits.
    """
    rows = manifest.rows
    options = replace(options, columns=options.columns | manifest.inferred_columns)
    visit_mode = visit_mode or (variant.visit_mode if variant else VisitMode.SEPARATE)
    requests_longitudinal = visit_mode is VisitMode.LONGITUDINAL or (
        visit_mode is VisitMode.AUTOMATIC and is_longitudinal(rows)
    )
    visits_leak_label = requests_longitudinal and is_label_determined_by_visit(rows)
    longitudinal = requests_longitudinal and not visits_leak_label
    groups = group_cases(rows, longitudinal)
    tubes = list(dict.fromkeys(row.tube for row in rows if "tube" not in row.cell_errors))

    messages = [*manifest.column_errors, *(message for group in groups for message in group.error_messages)]
    for name in options.covariates:
        messages += find_covariate_errors(
            name, {row.location: row.covariates[name] for row in rows if name in row.covariates}
        )
    messages += find_missing_tubes(groups, tubes)
    errors = [InputError("bad_manifest", message) for message in messages]
    visits = []
    if longitudinal:
        with _collect_errors(errors):
            visits = order_cohort_visits((row.subject, row.visit) for row in rows if row.visit)

    classes, labels = _assign_labels(groups, variant, options.positive, errors)
    samples = _read_samples(rows, read_sample or make_sample_reader(manifest), errors)
    plans = []
    for tube in tubes:
        if tube_samples := [samples[row.line] for row in rows if row.tube == tube and row.line in samples]:
            with _collect_errors(errors):
                plans.append(plan_tube(tube, tube_samples, variant, options, has_other_tubes=len(tubes) > 1))
    if plans and len(plans) == len(tubes):
        with _collect_errors(errors):
            _check_named_markers(plans, options)
    uses_burdens = variant is not None and _uses_burdens(variant, groups)
    with _collect_errors(errors):
        burden_tube = _find_burden_tube(tubes, options.burden_tube)
        if uses_burdens and tubes:
            check_burden_tube(rows, tubes[burden_tube])
    if errors:
        return CohortValidation(rows, samples, errors, None)

    sample_by_file = {row.file: samples[row.line] for row in rows}
    cases = [
        LabelledCase(
            case=read_case(group, sample_by_file.__getitem__, reads_diagnostic=False),
            subject=group.rows[0].subject,
            label=label,
            burdens=[(row.burden or 0.0) if uses_burdens else None for row in group.rows],
            batches=frozenset(row.batch for row in group.rows if row.batch),
        )
        for group, label in zip(groups, labels, strict=True)
    ]
    cohort = Cohort(
        cases=cases,
        classes=classes,
        tubes=plans,
        visits=visits,
        covariates=options.covariates,
        burden_tube=burden_tube,
        sample_batches={samples[row.line].name: row.batch for row in rows if row.batch},
        visits_leak_label=visits_leak_label,
    )
    return CohortValidation(rows, samples, [], cohort)


@contextmanager
def _collect_errors(errors: list[InputError]) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        errors.append(error)


def _uses_burdens(variant: Variant, groups: Sequence[RowGroup]) -> bool:
    if variant.burden_mode is BurdenMode.CALIBRATED_COUNT:
        return any(row.burden for group in groups for row in group.rows)
    return variant.burden_mode is BurdenMode.CALIBRATED_MEAN


def _assign_labels(
    groups: Sequence[RowGroup], variant: Variant | None, positive: str | None, errors: list[InputError]
) -> tuple[list[str], list[int]]:
    """Return the classes and the class index of each labelled group. Append label and burden errors to `errors`."""
    labelled_groups = [group for group in groups if group.rows[0].label is not None]
    classes: list[str] = []
    labels: list[int] = []
    if labelled_groups or not errors:
        with _collect_errors(errors):
            classes, labels = assign_classes(
                [str(group.rows[0].label) for group in labelled_groups],
                positive,
                requires_positive=variant is not None and variant.has_burden,
                labels_with_burden={row.label for group in groups for row in group.rows if row.label and row.burden},
            )
    if variant is not None and _uses_burdens(variant, groups):
        messages = find_burden_errors(labelled_groups, labels, classes, variant.name)
        errors.extend(InputError("bad_manifest", message) for message in messages)
    return classes, labels


def _read_samples(
    rows: Sequence[Row], read_sample: Callable[[Path], Sample], errors: list[InputError]
) -> dict[int, Sample]:
    """Return the readable samples by `Row.line`. Append read failures and duplicate samples to `errors`."""
    samples: dict[int, Sample] = {}
    first_row_by_digest: dict[str, Row] = {}
    for row in rows:
        if "file" in row.cell_errors:
            continue
        with _collect_errors(errors), prefix_errors(row.location):
            samples[row.line] = read_sample(row.file)
            first_row = first_row_by_digest.setdefault(samples[row.line].events_sha256, row)
            if first_row is not row:
                raise InputError(
                    "bad_cohort",
                    f"{row.file.name} ({row.subject}) has the same content as {first_row.file.name} "
                    f"({first_row.subject}) on {first_row.location}. List each sample once.",
                )
    return samples


def _check_named_markers(plans: Sequence[TubePlan], options: CohortOptions) -> None:
    names = [*(options.markers or []), *options.marker_transforms, *options.aliases]
    if unknown_names := [name for name in names if not any(plan.has_marker(name) for plan in plans)]:
        raise InputError(
            "missing_markers", f"no tube uses a marker named {', '.join(unknown_names)}. Check the spelling."
        )
    applied_gates = [gate for plan in plans for _, gate in plan.panel.cleanup.gates]
    if unused_gates := [gate for gate in options.gates if gate not in applied_gates]:
        raise InputError(
            "missing_markers", f"no tube has the marker of the gate {unused_gates[0]}. Check the spelling."
        )


def _find_burden_tube(tubes: Sequence[str | None], tube_name: str | None) -> int:
    if tube_name is None:
        return 0
    keys = [tube and make_text_key(tube) for tube in tubes]
    if make_text_key(tube_name) not in keys:
        raise InputError(
            "unknown_tube", f"{format_option('burden_tube', tube_name)} is not in the manifest's tube column."
        )
    return keys.index(make_text_key(tube_name))
