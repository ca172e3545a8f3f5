"""Selects the channels that a model learns from."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress

import numpy as np

from cytoserve.data.arrays import Floats
from cytoserve.data.channel_names import (
    is_compensated_name,
    is_mass_detector,
    make_name_key,
    split_pulse_feature,
    strip_dye,
    strip_name_tags,
)
from cytoserve.data.channels import Marker, get_channel_index, match_markers
from cytoserve.data.sample import FILE_COLUMN_KEYS, SAMPLE_COLUMN_KEYS, Channel, Sample
from cytoserve.errors import InputError, format_option

_VIABILITY_COLOUR = r"(aqua|blue|violet|yellow|green|red|n(ear)?ir)"
EXCLUDED_CHANNEL_PATTERNS = {
    "time": r"(hdr|delta)?time.*|hdr(t|ce|se|v)",
    "acquisition": r"(event|cell)length|center|offset|width|residual|beaddist|.*beads?|eq\d*",
    "barcode": r"(cd45)?bc\d+|.*barcode.*|mcb\d*|bcseparation.*|mahalanobis.*",
    "embedding": r"x?(bh|fit|opt)?(t?sne|visne|umap|pacmap|phate|trimap|pca?|embedsom|diffmap)([xyz]|\d+)?",
    "cluster or label": r".*(cluster|flowsom|phenograph|leiden|louvain).*|labels?|population|celltype|class|gate.*",
    "identifier": r"(orig|original)?(event|cell|sample|file|subject|patient|batch|row)(#|id|no|num|number|idx)?"
    r"|orig(inal)?id|.*index|id|unnamed.*|filescattered|",
    "quality flag": r"remove(from)?(all|fr|fs|fm)|goodvsbad|.*(peacoqc|flowai|flowcut|flowclean).*|qc(pass|flag)?"
    r"|saturated|cytoserve.*",
    "sort record": r"sorted|sort(id|class|decision|destination|result).*|(plate|tray)(location|position)?[xy]|dropid",
    "DNA or viability": r"dna\d*|cisplatin.*|.*viab.*|dead(cells?)?|live|l/d.*"
    rf"|(fixable)?{_VIABILITY_COLOUR}?(live[/&+]?dead.*|l/d)|{_VIABILITY_COLOUR}ld|fixable{_VIABILITY_COLOUR}|helixnp.*"
    rf"|ld{_VIABILITY_COLOUR}?|zombie.*|ghost(dye|red|violet|blue|uv|\d\d\d).*|(a|vi)vid|7aad"
    r"|fv[ds](\d+(v|uv)?)?|fv[ds]efluor\d+|viakrome.*|viadye.*|sytox.*|draq7|topro3|propidium.*",
}
"""Name key patterns by reason. These channels describe the acquisition or an earlier analysis, and can leak labels."""
TANDEM_DYE_KEYS = ("pc5", "pc55", "pc7")
"""Beckman Coulter's names for PE-Cy5, PE-Cy5.5 and PE-Cy7, which resemble the names of principal components."""
DNA_DYE_KEYS = ("dapi", "pi")
"""With a suffix, as in `DAPI-A`, these are also the names of detectors that measure antibodies."""
MIN_SPECTRAL_DETECTORS = 24
MIN_PROBE_EVENTS = 20
PROBE_EVENT_COUNT = 256
MAX_CATEGORIES = 32
_SPECTRAL_DETECTOR = re.compile(r"(uv|v|b|yg|r|imgb)\d\d?(\(\d+\))?")


def is_scatter(channel: Channel | Marker) -> bool:
    """Return True if the detector of `channel` measures forward or side scatter."""
    return re.match(r"v?[fs]sc|lightloss|[fs]s(lin|int|peak|tof|[ahw]?$)", make_name_key(channel.detector)) is not None


def select_default_markers(
    channels: Sequence[Channel], raw_detectors: Collection[str] = ()
) -> tuple[list[int], dict[str, str]]:
    """Return the indices of the channels to use, and the reason for excluding each other channel, by name."""
    has_mass_stains = any(is_mass_detector(channel.detector) and _has_stain(channel) for channel in channels)
    compensated_keys = {
        make_name_key(channel.detector) for channel in channels if is_compensated_name(channel.detector)
    }
    has_components = any(make_name_key(channel.name) == "pc1" for channel in channels)
    raw_detectors = {*raw_detectors, *_find_raw_detectors(channels)}
    indices = []
    exclusions = {}
    for index, channel in enumerate(channels):
        reason = _find_exclusion_reason(channel)
        if make_name_key(channel.name) in TANDEM_DYE_KEYS and not has_components:
            reason = None
        if channel.detector in raw_detectors:
            reason = "raw detector"
        if has_mass_stains and is_mass_detector(channel.detector) and not _has_stain(channel):
            reason = "no stain"
        if make_name_key(channel.detector) in compensated_keys and not is_compensated_name(channel.detector):
            reason = "has a compensated copy"
        if reason is None:
            indices.append(index)
        else:
            exclusions[channel.name] = reason
    return indices, exclusions


def _find_exclusion_reason(channel: Channel) -> str | None:
    key = make_name_key(channel.name)
    if key in SAMPLE_COLUMN_KEYS or key in FILE_COLUMN_KEYS or re.search(r"(?i)[ _.]id$", channel.name):
        return "identifier"
    stain = strip_dye(channel.name, channel.detector)
    viability_keys = {make_name_key(stain), make_name_key(split_pulse_feature(channel.name)[0])}
    if make_name_key(stain) in DNA_DYE_KEYS or any(
        re.fullmatch(EXCLUDED_CHANNEL_PATTERNS["DNA or viability"], viability_key) for viability_key in viability_keys
    ):
        return "DNA or viability"
    return next((reason for reason, pattern in EXCLUDED_CHANNEL_PATTERNS.items() if re.fullmatch(pattern, key)), None)


def _find_raw_detectors(channels: Sequence[Channel]) -> list[str]:
    """Return the detectors of a spectral array, such as `UV1 (375)-A`, if `channels` also has unmixed stains."""
    stems = {}
    has_unmixed_stains = False
    for channel in channels:
        stem, feature = split_pulse_feature(channel.detector)
        if feature and channel.name == channel.detector and _SPECTRAL_DETECTOR.fullmatch(make_name_key(stem)):
            stems[channel.detector] = stem
        elif not has_unmixed_stains and not is_scatter(channel) and _find_exclusion_reason(channel) is None:
            has_unmixed_stains = bool(feature) or _is_antigen_name(channel.name)
    return list(stems) if has_unmixed_stains and len(set(stems.values())) >= MIN_SPECTRAL_DETECTORS else []


def find_bookkeeping_markers(markers: Sequence[Marker], samples: Sequence[Sample]) -> dict[str, str]:
    """Return the reason for excluding each of `markers` whose values, in every sample, are not measurements.

    Such values are a row number, or a few integer codes among continuous channels: a flag, a cluster or a file index.
    """
    candidates = {marker.name for marker in markers if not _is_antigen_name(marker.name)}
    reasons: dict[str, str] = {}
    for sample in samples:
        if not candidates:
            break
        if len(sample) < MIN_PROBE_EVENTS:
            continue
        index = get_channel_index(sample.channels)
        probes = {}
        rows = sample.get_spaced_rows(PROBE_EVENT_COUNT)
        for marker in markers:
            if len(columns := index.find_candidates(marker)) == 1:
                with suppress(InputError):  # The validation of the panel reports an invalid column.
                    probes[marker.name] = columns[0], sample.events.take(rows, columns)[0]
        fractional_count = sum(not _is_integral(values) for _, values in probes.values())
        continuous_count = sum(len(np.unique(values)) > MAX_CATEGORIES for _, values in probes.values())
        # Among integer channels, a dim marker can also have few values.
        max_categories = MAX_CATEGORIES if 2 * fractional_count > len(probes) else 0
        max_categories = max_categories or (2 if 2 * continuous_count > len(probes) else 0)
        for name in candidates & probes.keys():
            column, values = probes[name]
            reason = _classify_integers(sample.read_channel(column), max_categories) if _is_integral(values) else None
            if reason is None:
                candidates.remove(name)
            else:
                reasons[name] = reason
    return {name: reason for name, reason in reasons.items() if name in candidates}


def _is_integral(values: Floats) -> bool:
    return np.array_equal(values, np.round(values), equal_nan=True)


def _classify_integers(values: Floats, max_categories: int) -> str | None:
    distinct_values = np.unique(values)
    if not _is_integral(distinct_values):
        return None
    if len(distinct_values) <= min(max_categories, len(values) // 4):
        return "flag or code, by its values"
    is_dense = distinct_values[-1] - distinct_values[0] < 2 * len(values)
    if len(distinct_values) == len(values) and (is_dense or (np.diff(values) > 0).all()):
        return "row number, by its values"
    return None


def _is_antigen_name(name: str) -> bool:
    return re.match(r"cd\d", make_name_key(name)) is not None


def choose_markers(
    channels: Sequence[Channel],
    marker_names: Sequence[str] | None,
    aliases: Mapping[str, Sequence[str]],
    raw_detectors: Collection[str] = (),
) -> tuple[list[Marker], dict[str, str]]:
    """Select a panel's markers from `channels`.

    Args:
        channels: The channels of a reference sample.
        marker_names: The markers that the user named, or None for `select_default_markers`.
        aliases: Other accepted spellings of each marker.
        raw_detectors: The sample's `raw_detectors`.

    Returns:
        The markers, with the detector appended to any repeated name, and the reasons for the default exclusions.
    """
    exclusions: dict[str, str] = {}
    if marker_names is None:
        indices, exclusions = select_default_markers(channels, raw_detectors)
    else:
        indices = match_markers([Marker(name, name, get_aliases(name, aliases)) for name in marker_names], channels)
    if not indices:
        raise InputError("no_markers", f"no channel is recognised as a marker. Pass {format_option('markers')}.")
    names = [strip_name_tags(channels[index].name) for index in indices]
    name_counts = Counter(names)
    markers = []
    for index, name in zip(indices, names, strict=True):
        detector = channels[index].detector
        marker_aliases = get_aliases(name, aliases)
        if name_counts[name] > 1 and name != detector:
            markers.append(Marker(f"{name} ({detector})", detector, [name, *marker_aliases]))
        else:
            markers.append(Marker(name, detector, marker_aliases))
    return markers, exclusions


def get_aliases(name: str, aliases: Mapping[str, Sequence[str]]) -> list[str]:
    """Return the other spellings in each entry of `aliases` that has `name` as its key or among its values."""
    groups = ([marker, *spellings] for marker, spellings in aliases.items())
    matching_groups = (group for group in groups if make_name_key(name) in map(make_name_key, group))
    return [spelling for group in matching_groups for spelling in group if spelling != name]


def _has_stain(channel: Channel) -> bool:
    return not is_mass_detector(strip_name_tags(channel.name))
