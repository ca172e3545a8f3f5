"""Fits a panel to training samples."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from cytoserve.data.arrays import Floats, Mask
from cytoserve.data.cell_types import collect_cell_types
from cytoserve.data.channels import Marker
from cytoserve.data.sample import Sample
from cytoserve.errors import prefix_errors
from cytoserve.preprocessing.compensation import Compensation, Compensator
from cytoserve.preprocessing.expression import Expression, fit_normalisation
from cytoserve.preprocessing.expression_scale import ExpressionLevels
from cytoserve.preprocessing.filters import Cleanup
from cytoserve.preprocessing.gene_selection import select_variable_genes
from cytoserve.preprocessing.marker_selection import is_scatter
from cytoserve.preprocessing.panel import Panel
from cytoserve.preprocessing.preprocessor import check_remaining_counts
from cytoserve.preprocessing.scale import ScaleRange
from cytoserve.preprocessing.transform_choice import select_default_transform
from cytoserve.preprocessing.transforms import Transform

MIN_EVENTS_PER_SAMPLE = 64
MAX_EVENTS_PER_SAMPLE = 2048
MAX_PROBE_VALUES = 1 << 24
MIN_HASH_MARKERS = 3
MAX_HASH_MARKERS = 64
MAX_SCALE_MARKERS = 64


@dataclass(frozen=True)
class PanelPlan:
    """The parts of a panel that the user's options and the files' headers determine. Nothing here is fitted.

    Attributes:
        markers: The markers, or empty to use the most variable of `genes`.
        compensation: The compensation policy.
        transform: The transform of every marker except scatter, or None to select it from the data.
        marker_transforms: Transforms by marker name, which override `transform`.
        flow_transform: The default transform for raw data from a digital flow cytometer.
        cleanup: The event filters, without thresholds.
        expression: The matrix and the count normalisation, without `count_fractions`.
        genes: For gene expression, the genes that every sample has.
        variable_genes: The number of `genes` to use if `markers` is empty.
        cell_type_column: The column of cell types, for a model that uses them.
    """

    markers: list[Marker]
    compensation: Compensation = field(default_factory=Compensation)
    transform: Transform | None = None
    marker_transforms: dict[str, Transform] = field(default_factory=dict)
    flow_transform: Transform = field(default_factory=lambda: Transform("arcsinh", 150))
    cleanup: Cleanup = field(default_factory=Cleanup)
    expression: Expression = field(default_factory=Expression)
    genes: list[Marker] = field(default_factory=list)
    variable_genes: int = 2000
    cell_type_column: str | None = None


def fit_panel(plan: PanelPlan, samples: Sequence[Sample]) -> Panel:
    """Fit the genes, filter thresholds, transforms and moments of `plan` to evenly spaced events of `samples`.

    Raises:
        InputError: If a sample does not match `plan`, or a filter removes every event.
    """
    expression = plan.expression
    markers = plan.markers
    samples = [expression.select_matrix(sample) for sample in samples]
    if plan.genes:
        expression = fit_normalisation(expression, samples)
        if expression.normalisation is not None:
            samples = [expression.normalise_counts(sample) for sample in samples]
        expression, variable_genes = select_variable_genes(expression, plan.genes, samples, plan.variable_genes)
        markers = markers or variable_genes
    required_markers = [*markers, *plan.cleanup.channels]
    event_budget = MAX_PROBE_VALUES // (len(required_markers) * len(samples))
    event_count = min(max(event_budget, MIN_EVENTS_PER_SAMPLE), MAX_EVENTS_PER_SAMPLE)
    probes = [_read_probe(sample, expression, required_markers, plan.compensation, event_count) for sample in samples]
    unfiltered_values = np.concatenate([probe.linear for probe in probes], axis=1)
    is_uncompensated = all(probe.raw is probe.linear for probe in probes)
    raw_values = unfiltered_values if is_uncompensated else np.concatenate([probe.raw for probe in probes], axis=1)

    cleanup = plan.cleanup.fit(raw_values, unfiltered_values)
    is_retained = np.ones(raw_values.shape[1], bool)
    for step, mask in cleanup.compute_masks(list(raw_values), unfiltered_values, None):
        is_retained &= mask
        check_remaining_counts(len(is_retained), {"finite": len(is_retained), step: int(is_retained.sum())})
    linear = _select_cells(unfiltered_values[: len(markers)], is_retained)

    stain_rows = [row for row, marker in enumerate(markers) if not is_scatter(marker)] or list(range(len(markers)))
    stain_values = unfiltered_values if len(stain_rows) == len(unfiltered_values) else unfiltered_values[stain_rows]
    stains = [markers[row] for row in stain_rows]
    default_transform = select_default_transform(stains, stain_values, expression, plan.flow_transform)
    transforms = [_select_transform(marker, plan, default_transform) for marker in markers]
    moments = [
        _compute_moments(transform(values.astype(np.float64)))
        for transform, values in zip(transforms, linear, strict=True)
    ]
    means, deviations = np.transpose(moments)
    if plan.genes:
        # A rarely expressed gene has a tiny deviation, which would make each cell that expresses it an outlier.
        deviations = np.maximum(deviations, np.median(deviations))

    densest_stains = np.argsort(-np.count_nonzero(stain_values, axis=1), kind="stable")[:MAX_SCALE_MARKERS]
    scale = ScaleRange.fit(
        [probe.linear for probe in probes],
        sorted(stain_rows[index] for index in densest_stains),
        is_logarithmic=default_transform == Transform() and expression.counts is None and not expression.is_embedding,
    )
    if expression.signed is False:
        expression = replace(expression, levels=ExpressionLevels.fit([probe.linear for probe in probes], scale.markers))
    return Panel(
        markers=markers,
        compensation=plan.compensation,
        transforms=transforms,
        means=means.tolist(),
        deviations=deviations.tolist(),
        scale=scale,
        hash_markers=_select_hash_markers(linear),
        cleanup=cleanup,
        expression=expression,
        cell_type_column=plan.cell_type_column,
        cell_types=[] if plan.cell_type_column is None else collect_cell_types(samples, plan.cell_type_column),
    )


@dataclass(frozen=True)
class _Probe:
    """Finite events [markers, cells] before and after compensation. The two are one array if no matrix is applied."""

    raw: Floats
    linear: Floats


def _read_probe(
    sample: Sample, expression: Expression, markers: Sequence[Marker], compensation: Compensation, event_count: int
) -> _Probe:
    with prefix_errors(sample.name):
        compensator = Compensator(expression.normalise_counts(sample), markers, compensation)
        measured_values = compensator.read_measured(sample.get_spaced_rows(event_count))
        linear = compensator.compensate(measured_values)
        is_finite = np.isfinite(linear).all(axis=0)
        if not is_finite.any():
            check_remaining_counts(len(is_finite), {"finite": 0})
    linear = _select_cells(linear, is_finite)
    raw_values = (
        _select_cells(measured_values[compensator.marker_rows], is_finite) if compensator.applies_matrix else linear
    )
    return _Probe(raw_values, linear)


def _select_cells(cells: Floats, mask: Mask) -> Floats:
    """Return `cells[:, mask]`, without a copy if `mask` is all true, since a probe of thousands of genes is large."""
    return cells if mask.all() else cells.compress(mask, axis=1)


def _select_transform(marker: Marker, plan: PanelPlan, default_transform: Transform) -> Transform:
    for name, transform in plan.marker_transforms.items():
        if marker.matches_name(name):
            return transform
    return Transform() if is_scatter(marker) and not plan.genes else plan.transform or default_transform


def _compute_moments(values: Floats) -> tuple[float, float]:
    """Return the mean and the standard deviation, which is replaced by 1 for a constant marker."""
    mean = float(values.mean())
    deviation = float(values.std())
    return mean, deviation if deviation > 1e-6 * max(abs(mean), 1e-6) else 1.0


def _select_hash_markers(linear: Floats) -> list[int]:
    """Add markers, most distinct values first, until their distinct combinations number 99% of the cells."""
    cells = linear[:, :: 1 + linear.shape[1] // 8192]
    sorted_values = np.sort(cells, axis=1)
    distinct_counts = (sorted_values[:, 1:] != sorted_values[:, :-1]).sum(axis=1)
    selected_rows: list[int] = []
    joint_codes = np.zeros(cells.shape[1], np.int64)
    for row in np.argsort(-distinct_counts, kind="stable")[:MAX_HASH_MARKERS].tolist():
        selected_rows.append(row)
        marker_codes = np.unique(cells[row], return_inverse=True)[1]
        joint_codes = np.unique(joint_codes * len(joint_codes) + marker_codes, return_inverse=True)[1]
        if len(selected_rows) >= MIN_HASH_MARKERS and joint_codes.max() + 1 >= 0.99 * len(joint_codes):
            break
    return selected_rows
