"""Distinguishes gene expression from cytometry, and finds the genes that all samples of a cohort have."""

from collections import Counter
from collections.abc import Mapping, Sequence

from cytoserve.data.channel_names import make_name_key
from cytoserve.data.channels import ChannelIndex, Marker
from cytoserve.data.sample import Sample
from cytoserve.errors import raise_if_errors
from cytoserve.preprocessing.marker_selection import get_aliases, select_default_markers

MAX_ANTIBODY_COUNT = 150
CYTOMETER_CHANNEL_KEYS = {"time", "fsca", "ssca", "eventlength"}
"""Spectral and imaging cytometers have hundreds of channels, but always include one of these."""


def is_gene_expression(sample: Sample) -> bool:
    """Return True if `sample` is sparse or has over `MAX_ANTIBODY_COUNT` channels, and has no cytometer channel."""
    if not sample.is_sparse and len(sample.channels) <= MAX_ANTIBODY_COUNT:
        return False
    return not any(make_name_key(channel.detector) in CYTOMETER_CHANNEL_KEYS for channel in sample.channels)


def find_common_genes(
    reference: Sample, samples: Sequence[Sample], aliases: Mapping[str, Sequence[str]]
) -> tuple[list[Marker], dict[str, str]]:
    """Return the genes of `reference` that every sample has exactly once, and the reason for excluding each other.

    Raises:
        InputError: `panel_mismatch` if a sample has fewer than half of the genes of `reference`.
    """
    # A table can have embeddings and cluster assignments among its columns.
    exclusions = {} if reference.is_feature_matrix else select_default_markers(reference.channels)[1]
    names = dict.fromkeys(channel.name for channel in reference.channels if channel.name not in exclusions)
    genes = [Marker(name, name, get_aliases(name, aliases)) for name in names]
    # Deduplicate by identity first, because hashing a long channel list is slow.
    distinct_samples = {id(sample.channels): sample for sample in samples}.values()
    messages = []
    for sample in {tuple(sample.channels): sample for sample in distinct_samples}.values():
        index = ChannelIndex(sample.channels)
        candidate_lists = [index.find_candidates(gene) for gene in genes]
        match_counts = Counter(channel_index for candidates in candidate_lists for channel_index in candidates)
        for gene, candidates in zip(genes, candidate_lists, strict=True):
            if len(candidates) != 1 or match_counts[candidates[0]] > 1:
                exclusions.setdefault(gene.name, "named twice" if candidates else "not in every file")
        gene_count = sum(map(bool, candidate_lists))
        if 2 * gene_count < len(genes):
            messages.append(
                f"{sample.name}: the sample has only {gene_count:,} of the {len(genes):,} genes of {reference.name}. "
                "Name the genes in all files by symbol, or in all files by id."
            )
    raise_if_errors("panel_mismatch", "Gene matching failed with {errors}:", messages)
    return [gene for gene in genes if gene.name not in exclusions], exclusions
