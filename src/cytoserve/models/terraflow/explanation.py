"""The findings of a TerraFlow model: its phenotypes, their significance, and marker elimination."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cytoserve.data.arrays import Floats
from cytoserve.models.findings import CLASS_COLUMN, Curves, Findings, HeatMap, Table, Value
from cytoserve.models.terraflow.design import Design
from cytoserve.models.terraflow.elimination import MIN_AUC_FRACTION, Elimination, eliminate_markers
from cytoserve.models.terraflow.lattice import count_phenotypes
from cytoserve.models.terraflow.phenotype_counts import PhenotypeCounts
from cytoserve.models.terraflow.search import Selection, compute_adjusted_p_values
from cytoserve.models.terraflow.settings import SearchSettings

SIGNIFICANCE_LEVEL = 0.05
MAX_ALTERNATIVE_GATES = 3


@dataclass(frozen=True)
class SearchResult:
    """A selection of cell types, with the inputs of the search that produced it."""

    counts: PhenotypeCounts
    design: Design
    selection: Selection
    settings: SearchSettings
    marker_names: list[str]


def build_findings(search: SearchResult, profiles: Floats, extra_tables: Sequence[Table], seed: int) -> Findings:
    """Test the selected phenotypes by permutation, run marker elimination, and report both.

    Args:
        search: The completed search.
        profiles: [selected phenotypes, markers], the fraction of each phenotype's cells that are positive.
        extra_tables: Variant-specific tables to include.
        seed: The seed of the permutations and of the elimination folds.
    """
    counts, design, selection, settings = search.counts, search.design, search.selection, search.settings
    names = counts.lattice.format_names(selection.phenotypes, search.marker_names)
    contrasts = [cell_type.contrast for cell_type in selection.cell_types]
    all_correlations = design.compute_correlations(counts.compute_abundances(selection.phenotypes))
    correlations = all_correlations[np.arange(len(names)), contrasts]
    p_values = compute_adjusted_p_values(counts, design, np.abs(correlations), settings.permutations, seed)
    significant_names = []
    if selection.passes_fdr:
        significant_names = [
            name for name, p_value in zip(names, p_values, strict=True) if p_value <= SIGNIFICANCE_LEVEL
        ]

    order = np.argsort(-correlations, kind="stable")
    heat_map = HeatMap(
        title="Markers within each phenotype",
        rows=[names[index] for index in order],
        columns=search.marker_names,
        values=(100 * profiles[order]).round(1).tolist(),
        unit="% of the phenotype's cells that are positive",
        bars={"Correlation with class": correlations[order].tolist()},
    )
    tables = [_build_phenotype_table(search, names, correlations, p_values, significant_names)]
    if gate_table := _build_gate_table(search):
        tables.append(gate_table)
    tables += extra_tables
    notes = [_describe_significance(selection, len(significant_names)), _describe_search_space(counts)]
    if design.paired_subject_count:
        notes.append(f"Paired comparison: {design.paired_subject_count} subjects are each compared with themselves.")

    curves = []
    smallest_panel = []
    if elimination := eliminate_markers(counts, design, settings, seed):
        tables.append(_build_elimination_table(elimination, search.marker_names))
        panel_sizes = np.arange(1.0, len(search.marker_names) + 1).tolist()
        curves.append(Curves("AUC by panel size", "Markers", "Held-out AUC", panel_sizes, {"AUC": elimination.aucs}))
        if significant_names:
            smallest_panel = [search.marker_names[marker] for marker in elimination.smallest_panel]
            notes.append(_describe_smallest_panel(elimination, smallest_panel))
    summary_fields: dict[str, Value | list[str]] = {
        "exploratory": not significant_names,
        "passes_fdr": selection.passes_fdr,
        "findings": significant_names,
        "smallest_panel": smallest_panel,
        "phenotypes": count_phenotypes(len(search.marker_names), counts.lattice.depth),
        "phenotypes_searched": len(counts.phenotypes),
        "detection_limit": counts.detection_limit,
        "paired_subjects": design.paired_subject_count,
    }
    return Findings(notes=notes, facts=summary_fields, tables=tables, heat_maps=[heat_map], curves=curves)


def _describe_significance(selection: Selection, significant_count: int) -> str:
    selected_count = len(selection.cell_types)
    if significant_count:
        return f"Findings: {significant_count} of the model's {selected_count} phenotypes pass the permutation test."
    failed_test = "the permutation test" if selection.passes_fdr else "FDR"
    return (
        f"Exploratory: no phenotype passes {failed_test}. The model predicts from the strongest {selected_count}, "
        "which may be false positives."
    )


def _describe_search_space(counts: PhenotypeCounts) -> str:
    lattice = counts.lattice
    return (
        f"All {count_phenotypes(lattice.marker_count, lattice.depth):,} phenotypes of up to {lattice.depth} markers "
        f"were counted. {len(counts.phenotypes):,} differ from their parents and reach the detection limit of "
        f"{counts.detection_limit:,.4g} cells a sample. That is {counts.detection_limit / counts.median_size:.2%} of "
        f"the {counts.median_size:,.0f} cells that were read of the median sample, within the training limit on cells."
    )


def _describe_smallest_panel(elimination: Elimination, panel_names: list[str]) -> str:
    panel = set(elimination.smallest_panel)
    matching_fold_count = sum(set(order[: len(panel)]) == panel for order in elimination.fold_orders)
    return (
        f"The smallest panel that retains {MIN_AUC_FRACTION:.0%} of the best AUC is {', '.join(panel_names)}. Panels "
        f"of that size reached {elimination.aucs[len(panel) - 1]:.2f}, and {matching_fold_count} of "
        f"{len(elimination.fold_orders)} folds selected this one. Its size was selected on the same curve, so confirm "
        "it on new data."
    )


def _build_phenotype_table(
    search: SearchResult, names: list[str], correlations: Floats, p_values: Floats, significant_names: list[str]
) -> Table:
    design = search.design
    fractions = search.counts.compute_fractions(search.selection.phenotypes)
    columns = ["phenotype", CLASS_COLUMN, "% in class", "% in others", "r", "adjusted p", "finding"]
    if design.paired_subject_count:
        columns.append("pairs higher in class")
    rows = []
    for index, cell_type in enumerate(search.selection.cell_types):
        label = int(design.contrasts[cell_type.contrast])
        class_means, other_means = design.compute_subject_means(fractions[index], label)
        row: list[Value] = [
            names[index],
            label,
            100 * float(np.nanmean(class_means)),
            100 * float(np.nanmean(other_means)),
            float(correlations[index]),
            float(p_values[index]),
            names[index] in significant_names,
        ]
        if design.paired_subject_count:
            row.append(f"{(class_means > other_means).sum()} of {np.isfinite(class_means - other_means).sum()}")
        rows.append(row)
    caption = (
        f"p is from {search.settings.permutations:,} permutations of the labels by subject, each searched over all "
        "phenotypes. The percentages and r are from the cohort that selected the phenotype, so they overstate its "
        "effect."
    )
    return Table("Phenotypes", columns, rows, caption)


def _build_gate_table(search: SearchResult) -> Table | None:
    rows: list[list[Value]] = []
    for cell_type in search.selection.cell_types:
        gates = cell_type.gates[: 1 + MAX_ALTERNATIVE_GATES]
        name, *alternatives = search.counts.lattice.format_names(gates, search.marker_names)
        if alternatives:
            rows.append([name, "; ".join(alternatives)])
    caption = "The strongest other gates that select largely the same cells."
    return Table("Alternative gates", ["phenotype", "gates"], rows, caption) if rows else None


def _build_elimination_table(elimination: Elimination, marker_names: list[str]) -> Table:
    fold_count = len(elimination.fold_orders)
    rows: list[list[Value]] = [
        [panel_size, marker_names[marker], auc, f"{elimination.count_supporting_folds(panel_size)} of {fold_count}"]
        for panel_size, (marker, auc) in enumerate(zip(elimination.marker_order, elimination.aucs, strict=True), 1)
    ]
    caption = (
        "A panel consists of its row and those above. Each fold ran its own elimination, so the AUC is that of "
        "selecting this many markers, and the folds may have selected different ones."
    )
    return Table("Marker elimination", ["markers", "adds", "AUC", "folds that kept it"], rows, caption)
