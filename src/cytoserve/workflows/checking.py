"""Checks a cohort or a file without training."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from cytoserve.data.io.reading import read_sample
from cytoserve.data.manifest.reading import ManifestSource, Row, read_manifest
from cytoserve.data.sample import DataSet, Sample, UnusableSpillover
from cytoserve.errors import InputError
from cytoserve.models.variants import find_variant
from cytoserve.training.cohort.loading import validate_cohort
from cytoserve.training.cohort.panel_differences import PanelDifference, find_panel_differences
from cytoserve.workflows.options import (
    TrainingArguments,
    parse_cohort_options,
    parse_training_options,
    validate_arguments,
)
from cytoserve.workflows.reporter import Reporter
from cytoserve.workflows.tasks import describe_cohort

ROW_FIELDS = ("line", "sample_id", "subject", "label", "case", "burden", "tube", "visit", "batch", "covariates")


@dataclass(frozen=True)
class CohortCheck:
    """How a manifest was read, and every reason for which training would reject it.

    Attributes:
        columns: The header of each role's column.
        classes: The class names, or empty if the cohort could not be loaded.
        rows: The rows whose sample was found.
        unmatched_rows: The rows whose sample was not found.
        unmatched_files: The files in the samples' directory that no row names.
        panel_differences: The files whose channels differ from their tube's most frequent panel.
        errors: What training would raise.
        has_sample_files: Whether each sample is a separate file.
    """

    columns: dict[str, str]
    classes: list[str]
    rows: list[Row]
    unmatched_rows: list[Row]
    unmatched_files: list[Path]
    panel_differences: list[PanelDifference]
    errors: list[InputError]
    has_sample_files: bool

    def to_dict(self) -> dict[str, Any]:
        """Return the output of `check --json`."""
        return {
            "ok": not self.errors,
            "columns": self.columns,
            "classes": self.classes,
            "positive": self.classes[1] if len(self.classes) == 2 else None,
            "rows": [{"file": str(row.file)} | {name: getattr(row, name) for name in ROW_FIELDS} for row in self.rows],
            "unmatched_rows": [
                {"line": row.line, "name": row.sample_id or row.file.name} for row in self.unmatched_rows
            ],
            "unmatched_files": [str(file) for file in self.unmatched_files],
            "panel_differences": [asdict(difference) for difference in self.panel_differences],
            "problems": [error.to_dict()["error"] for error in self.errors],
        }


@dataclass(frozen=True)
class FileSummary:
    """The contents of a sample file. The field names are the keys of `inspect --json`.

    Attributes:
        events: The number of events.
        channels: The detector names.
        markers: Each channel's marker, if it has one.
        medians: Each channel's uncompensated median, or None if it has no finite value.
        notes: How the file was interpreted.
        data_sets: All of the file's data sets, if it has several.
    """

    events: int
    channels: list[str]
    markers: list[str | None]
    medians: list[float | None]
    notes: list[str]
    data_sets: list[DataSet]


def check_cohort(
    cohort: ManifestSource, model: str | None, reporter: Reporter, **options: Unpack[TrainingArguments]
) -> CohortCheck:
    """Run training's checks on `cohort`: those of the variant `model` or, with None, those that every variant makes."""
    options = validate_arguments(options, TrainingArguments)
    variant, cohort_options = None if model is None else find_variant(model), parse_cohort_options(options)
    manifest = read_manifest(cohort, cohort_options, cohort_options.covariates)
    review = validate_cohort(manifest, variant, cohort_options)
    errors = list(review.errors)
    if review.cohort is not None:
        from cytoserve.training.folds import create_folds

        try:
            reporter.report_notice(describe_cohort(review.cohort, variant))
            create_folds(review.cohort, parse_training_options(options))
        except InputError as error:
            errors.append(error)
    matched_rows = [row for row in review.rows if "file" not in row.cell_errors]
    listed_files = [row.file for row in matched_rows]
    listed_files += [row.diagnostic_file for row in review.rows if row.diagnostic_file]
    return CohortCheck(
        columns=manifest.columns,
        classes=review.cohort.classes if review.cohort else [],
        rows=matched_rows,
        unmatched_rows=[row for row in review.rows if "file" in row.cell_errors],
        unmatched_files=manifest.locator.find_unlisted_files(listed_files),
        panel_differences=find_panel_differences(review),
        errors=errors,
        has_sample_files=manifest.has_sample_files,
    )


def inspect_file(path: Path) -> FileSummary:
    """Summarise a sample file, or its first data set if `path` selects none."""
    sample = read_sample(path, data_set=1)
    notes = [*sample.notes, *_describe_compensation(sample)]
    if sample.data_sets:
        data_sets = ", ".join(map(str, sample.data_sets))
        notes.append(f"This is data set #{sample.data_set} of {data_sets}. Add a number to the path to choose: FILE#2.")
    medians = [_compute_median(sample, index, notes) for index in range(len(sample.channels))]
    detectors, markers = (
        [channel.detector for channel in sample.channels],
        [channel.marker for channel in sample.channels],
    )
    return FileSummary(len(sample), detectors, markers, medians, notes, sample.data_sets)


def _describe_compensation(sample: Sample) -> list[str]:
    if sample.spillover is None or sample.spillover.is_identity or sample.compensated:
        return []
    if isinstance(sample.spillover, UnusableSpillover):
        return [f"It cannot be compensated: {sample.spillover.error_message}"]
    return [f"It has a spillover matrix for {len(sample.spillover.detectors)} channels."]


def _compute_median(sample: Sample, channel_index: int, notes: list[str]) -> float | None:
    """Return the median of the channel's finite values, and append a note to `notes` if there are others."""
    try:
        values = sample.read_channel(channel_index)
    except InputError as error:
        notes.append(f"A channel cannot be used: {error.message}")
        return None
    finite_values = values[np.isfinite(values)]
    if invalid_count := len(values) - len(finite_values):
        notes.append(f"{sample.channels[channel_index]} is empty or not finite in {invalid_count:,} of the events.")
    return float(np.median(finite_values.astype(np.float64))) if len(finite_values) else None
