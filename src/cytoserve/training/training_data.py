"""Builds one tube's `TrainingSet` from a subset of a cohort's cases."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from cytoserve.data.arrays import Floats, Integers
from cytoserve.data.sample import Sample
from cytoserve.errors import prefix_errors
from cytoserve.models.card import Shape
from cytoserve.models.training_set import TrainingSet
from cytoserve.preprocessing.covariates import Covariate, encode_covariates
from cytoserve.preprocessing.panel_fitting import fit_panel
from cytoserve.preprocessing.preprocessor import PreparedSample, Preprocessor, check_remaining_counts
from cytoserve.training.cohort.loading import Cohort
from cytoserve.training.cohort.options import TrainingOptions
from cytoserve.training.cohort.panel_planning import TubePlan

# The limits on one fit's cells times markers, which apply to cohorts with hundreds of samples or thousands of genes.
MAX_CYTOMETRY_VALUES = 1 << 27
MAX_GENE_VALUES = 1 << 25
MIN_CELLS_PER_SAMPLE = 200
MIN_ROWS_PER_READ = 4096


@dataclass(frozen=True)
class _DrawnRows:
    cells: Floats
    """[cells, inputs], preprocessed and in random order."""
    rows: Integers
    sample_size: float
    """The estimated number of cells in the full sample that pass clean-up."""


def create_training_set(
    cohort: Cohort, case_indices: Integers, tube: TubePlan, covariates: Sequence[Covariate], options: TrainingOptions
) -> tuple[TrainingSet, list[float]]:
    """Fit the tube's panel to the cases at `case_indices`, and draw up to `options.max_cells` from each sample.

    Returns:
        The training set, and the number of cells that pass clean-up in each full sample.
    """
    cases = [cohort.cases[index] for index in case_indices]
    members = [
        (case_index, case_sample, burden)
        for case_index, case in enumerate(cases)
        for case_sample, burden in zip(case.case.samples, case.burdens, strict=True)
        if case_sample.tube == tube.name
    ]
    sample_cases, case_samples, burdens = zip(*members, strict=True)
    samples = [case_sample.sample for case_sample in case_samples]
    panel = fit_panel(tube.panel, samples)
    preprocessor = Preprocessor(panel)
    max_values = MAX_GENE_VALUES if tube.panel.genes else MAX_CYTOMETRY_VALUES
    cell_count = min(options.max_cells, max(MIN_CELLS_PER_SAMPLE, max_values // (len(panel.markers) * len(samples))))
    draws = [_draw_rows(sample, preprocessor, cell_count, options.seed) for sample in samples]
    encoded_covariates = np.stack([encode_covariates(covariates, case.case.covariates) for case in cases])
    visit_indices = [
        cohort.visits.index(str(case_sample.visit)) if cohort.visits else 0 for case_sample in case_samples
    ]
    training_set = TrainingSet(
        shape=Shape(
            markers=len(panel.markers),
            classes=len(cohort.classes),
            visits=max(1, len(cohort.visits)),
            covariates=encoded_covariates.shape[1],
            cell_types=len(panel.cell_types),
        ),
        panel=panel,
        cells=torch.from_numpy(np.concatenate([draw.cells for draw in draws])),
        offsets=torch.tensor([0, *(len(draw.cells) for draw in draws)]).cumsum(dim=0),
        sample_case=torch.tensor(sample_cases),
        sample_visit=torch.tensor(visit_indices),
        burdens=None if None in burdens else torch.tensor(burdens),
        labels=torch.from_numpy(cohort.labels[case_indices]),
        subjects=torch.from_numpy(cohort.subjects[case_indices]),
        covariates=torch.from_numpy(encoded_covariates),
        cell_labels=_select_cell_labels(cohort, samples, draws),
        final=len(case_indices) == len(cohort.cases),
        visit_names=cohort.visits,
        sample_batches=[cohort.sample_batches.get(sample.name) for sample in samples],
    )
    return training_set, [draw.sample_size for draw in draws]


def fit_covariates(cohort: Cohort, case_indices: Integers) -> list[Covariate]:
    """Fit each covariate's encoding to the cases at `case_indices`."""
    columns = {name: [case.case.covariates[name] for case in cohort.cases] for name in cohort.covariates}
    return [Covariate.fit(name, [values[index] for index in case_indices], values) for name, values in columns.items()]


def _draw_rows(sample: Sample, preprocessor: Preprocessor, cell_count: int, seed: int) -> _DrawnRows:
    """Read random rows until `cell_count` of them have passed clean-up, or the sample is exhausted."""
    rng = np.random.default_rng([seed, len(sample)])
    has_cleanup = bool(preprocessor.panel.cleanup.steps)
    rows = rng.choice(len(sample), len(sample) if has_cleanup else min(len(sample), cell_count), replace=False)
    cell_blocks: list[Floats] = []
    retained_rows = []
    read_count = 0
    remaining_counts: Counter[str] = Counter()
    with prefix_errors(sample.name):
        prepared_sample = PreparedSample(sample, preprocessor)
        while read_count < len(rows) and sum(map(len, cell_blocks)) < cell_count:
            block_rows = rows[read_count : read_count + max(cell_count, MIN_ROWS_PER_READ)]
            block = prepared_sample.read_block(block_rows)
            cell_blocks.append(block.cells.T)
            retained_rows.append(block_rows if block.is_retained is None else block_rows[block.is_retained])
            remaining_counts.update(block.remaining_counts)
            read_count += len(block_rows)
        check_remaining_counts(read_count, remaining_counts)
    cells = np.concatenate(cell_blocks)
    sample_size = len(cells) * len(sample) / read_count
    return _DrawnRows(np.ascontiguousarray(cells[:cell_count]), np.concatenate(retained_rows)[:cell_count], sample_size)


def _select_cell_labels(cohort: Cohort, samples: Sequence[Sample], draws: Sequence[_DrawnRows]) -> torch.Tensor | None:
    if not cohort.cell_labels:
        return None
    labels = [
        cohort.cell_labels[sample.name][draw.rows]
        if sample.name in cohort.cell_labels
        else np.full(len(draw.rows), np.nan)
        for sample, draw in zip(samples, draws, strict=True)
    ]
    return torch.from_numpy(np.concatenate(labels))
