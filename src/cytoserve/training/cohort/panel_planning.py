"""Derives a tube's markers, compensation and clean-up from its samples' headers, and validates every sample."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from cytoserve.data.cell_types import choose_cell_type_column
from cytoserve.data.channel_names import make_name_key
from cytoserve.data.channels import ChannelIndex, Marker, match_markers
from cytoserve.data.sample import Sample, Spillover
from cytoserve.errors import InputError, format_option, prefix_errors, raise_if_errors
from cytoserve.models.variants import CellTypeMode, Variant
from cytoserve.preprocessing.compensation import Compensation, Compensator, find_uncompensated_twins
from cytoserve.preprocessing.expression import Expression, has_raw_counts
from cytoserve.preprocessing.filters import plan_cleanup
from cytoserve.preprocessing.marker_selection import choose_markers, find_bookkeeping_markers
from cytoserve.preprocessing.panel_fitting import PanelPlan
from cytoserve.preprocessing.transforms import Transform
from cytoserve.training.cohort.gene_planning import find_common_genes, is_gene_expression
from cytoserve.training.cohort.options import CohortOptions


@dataclass(frozen=True)
class TubePlan:
    """The preprocessing plan of one tube.

    Attributes:
        name: The tube's name, or None if the manifest has no tube column.
        panel: The input of `fit_panel`.
        exclusions: The reason for excluding each unused channel, by channel name.
    """

    name: str | None
    panel: PanelPlan
    exclusions: dict[str, str]

    def has_marker(self, name: str) -> bool:
        return any(marker.matches_name(name) for marker in self.panel.markers or self.panel.genes)


def group_by_panel(samples: Sequence[Sample]) -> list[list[Sample]]:
    """Group `samples` by their set of channel names, largest group first."""
    channel_lists = {id(sample.channels): sample.channels for sample in samples}
    key_by_list_id = {
        list_id: frozenset(make_name_key(channel.name) for channel in channels)
        for list_id, channels in channel_lists.items()
    }
    groups = defaultdict(list)
    for sample in samples:
        groups[key_by_list_id[id(sample.channels)]].append(sample)
    return sorted(groups.values(), key=len, reverse=True)


def plan_tube(
    name: str | None,
    samples: Sequence[Sample],
    variant: Variant | None,
    options: CohortOptions,
    *,
    has_other_tubes: bool,
) -> TubePlan:
    """Plan the preprocessing of one tube, taking the most frequent panel among `samples` as the reference.

    Args:
        name: The tube's name.
        samples: The tube's samples.
        variant: The variant to train, or None for the defaults.
        options: The user's options.
        has_other_tubes: If true, markers and gates in `options` that this tube lacks are skipped.

    Raises:
        InputError: If a sample or an option does not match the reference panel.
    """
    with prefix_errors(samples[0].name):
        expression = Expression(samples[0].resolve_matrix_name(options.matrix), options.columns.get("file"))
    _map_samples(samples, lambda sample: sample.check_single_sample(expression.sample_column))
    samples = _map_samples(samples, expression.select_matrix)
    reference = group_by_panel(samples)[0][0]
    index = ChannelIndex(reference.channels)
    type_column = choose_cell_type_column(samples, options.cell_type)
    has_genes = not expression.is_embedding and (
        is_gene_expression(reference) if options.genes is None else options.genes > 0
    )
    plan = PanelPlan(
        markers=[],
        transform=options.transform,
        marker_transforms=options.marker_transforms,
        expression=expression,
        cell_type_column=type_column if _uses_cell_types(variant, options) else None,
    )
    if variant is not None:
        plan = replace(plan, flow_transform=Transform.parse(variant.flow_transform))

    marker_names = options.markers
    if marker_names is not None and has_other_tubes:
        marker_names = [marker_name for marker_name in marker_names if index.has_channel(marker_name)]
    if marker_names is None and expression.is_embedding:
        marker_names = [channel.name for channel in reference.channels]
    exclusions: dict[str, str] = {}
    if marker_names is not None or not has_genes:
        with prefix_errors(reference.name):
            if marker_names is None:
                markers, exclusions = _choose_default_markers(reference, samples, options)
            else:
                markers, _ = choose_markers(reference.channels, marker_names, options.aliases)
        plan = replace(plan, markers=markers)
    if has_genes:
        plan, exclusions = _plan_genes(plan, reference, samples, options)
    # Numeric cell types, such as cluster numbers, are channels, and must not become markers by default.
    if (
        marker_names is None
        and type_column is not None
        and index.has_channel(type_column)
        and type_column not in reference.text_columns
    ):
        plan = replace(
            plan,
            markers=[marker for marker in plan.markers if not marker.matches_name(type_column)],
            genes=[gene for gene in plan.genes if not gene.matches_name(type_column)],
        )
        exclusions[type_column] = "cell type"

    gates = [
        gate
        for gate in options.gates
        if not has_other_tubes
        or index.has_channel(gate.marker)
        or any(marker.matches_name(gate.marker) for marker in plan.markers)
    ]
    with prefix_errors(reference.name):
        cleanup = plan_cleanup(plan.markers, reference.channels, options.clean, gates)
    compensation = _plan_compensation(samples, [*plan.markers, *cleanup.channels], options)
    markers = _record_other_detectors(plan.markers, samples)
    return TubePlan(name, replace(plan, markers=markers, cleanup=cleanup, compensation=compensation), exclusions)


def _choose_default_markers(
    reference: Sample, samples: Sequence[Sample], options: CohortOptions
) -> tuple[list[Marker], dict[str, str]]:
    """Return the markers, and the reason for excluding each other channel by its name, its values or the matrix."""
    spillover = options.compensation if isinstance(options.compensation, Spillover) else reference.spillover
    counterparts = {}
    if spillover and not spillover.is_identity and options.compensation != "none" and not reference.compensated:
        counterparts = find_uncompensated_twins(spillover, reference.channels)
        detectors = {channel.detector for channel in reference.channels}
        counterparts = {
            detector: counterpart for detector, counterpart in counterparts.items() if counterpart in detectors
        }
    channels = [channel for channel in reference.channels if channel.detector not in counterparts]
    markers, exclusions = choose_markers(channels, None, options.aliases, reference.raw_detectors)
    exclusions |= dict.fromkeys(counterparts, "not in the spillover matrix")
    bookkeeping_reasons = find_bookkeeping_markers(markers, samples)
    if len(bookkeeping_reasons) == len(markers):
        return markers, exclusions
    return [marker for marker in markers if marker.name not in bookkeeping_reasons], exclusions | bookkeeping_reasons


def _record_other_detectors(markers: Sequence[Marker], samples: Sequence[Sample]) -> list[Marker]:
    markers = list(markers)
    for channels in {id(sample.channels): sample.channels for sample in samples}.values() if markers else ():
        for marker_index, channel_index in enumerate(match_markers(markers, channels)):
            marker, channel = markers[marker_index], channels[channel_index]
            if marker.detector != channel.detector and marker.is_new_detector(channel):
                markers[marker_index] = replace(marker, other_detectors=[*marker.other_detectors, channel.detector])
    return markers


def _uses_cell_types(variant: Variant | None, options: CohortOptions) -> bool:
    mode = variant.cell_type_mode if variant else CellTypeMode.IGNORED
    return mode is CellTypeMode.INPUT or (mode is CellTypeMode.EXPLANATION and bool(options.cell_type))


def _plan_genes(
    plan: PanelPlan, reference: Sample, samples: Sequence[Sample], options: CohortOptions
) -> tuple[PanelPlan, dict[str, str]]:
    if options.clean or options.gates:
        raise InputError(
            "bad_option",
            f"{format_option('clean')} and {format_option('gate')} are for cytometry data. Filter the cells of gene "
            "expression data before exporting it.",
        )
    genes, exclusions = find_common_genes(reference, samples, options.aliases)
    expression = replace(plan.expression, counts=2 * sum(_map_samples(samples, has_raw_counts)) > len(samples))
    heading = f"Sample validation failed with {{errors}} ({format_option('matrix')} selects raw or a layer):"
    _map_samples(samples, expression.select_matrix, heading)
    plan = replace(plan, expression=expression, genes=genes, variable_genes=options.genes or plan.variable_genes)
    return plan, exclusions


def _plan_compensation(samples: Sequence[Sample], markers: Sequence[Marker], options: CohortOptions) -> Compensation:
    def validate_samples(compensation: Compensation) -> list[bool]:
        """Validate every sample against `markers` and `compensation`, and return whether each needs a matrix."""
        heading = f"Panel validation failed with {{errors}} ({format_option('markers')} selects a common subset):"
        return _map_samples(samples, lambda sample: _needs_matrix(sample, markers, compensation), heading)

    if isinstance(options.compensation, Spillover):
        compensation = Compensation("required", options.compensation)
    else:
        compensation = Compensation("never" if options.compensation == "none" else "if_present")
    if markers and any(validate_samples(compensation)) and compensation.rule == "if_present":
        compensation = Compensation("required")
        validate_samples(compensation)
    has_matrices = any(sample.spillover and not sample.spillover.is_identity for sample in samples)
    if options.compensated and has_matrices and compensation.rule == "if_present":
        return Compensation("applied")
    return compensation


def _needs_matrix(sample: Sample, markers: Sequence[Marker], compensation: Compensation) -> bool:
    try:
        return Compensator(sample, markers, compensation).applies_matrix
    except InputError as error:
        if error.code != "bad_spillover" or compensation.matrix is not None:
            raise
        remedy = f"{format_option('compensation')} names a file with the matrix to apply, or none."
        raise InputError(error.code, f"{error.message} {remedy}") from None


def _map_samples[Result](
    samples: Sequence[Sample],
    function: Callable[[Sample], Result],
    heading: str = "Sample validation failed with {errors}:",
) -> list[Result]:
    """Apply `function` to each sample, and raise one `panel_mismatch` that names all samples for which it failed."""
    results = []
    messages = []
    for sample in samples:
        try:
            results.append(function(sample))
        except InputError as error:
            messages.append(f"{sample.name}: {error.message}")
    raise_if_errors("panel_mismatch", heading, messages)
    return results
