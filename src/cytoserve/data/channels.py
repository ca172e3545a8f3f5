"""Matches a panel's markers to a sample's channels by name. An ambiguous match is an error."""

import difflib
from collections import defaultdict, deque
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from cytoserve.data.channel_names import (
    is_compensated_name,
    make_name_key,
    split_header,
    split_pulse_feature,
    strip_dye,
)
from cytoserve.data.sample import Channel
from cytoserve.errors import InputError, format_option, select_remedy

type AliasAssignments = str | Sequence[str] | Mapping[str, str | Sequence[str]]
"""One or more `MARKER=SPELLING`, or one or more spellings by marker."""

MAX_LISTED_MARKERS = 12


@dataclass(frozen=True)
class Marker:
    """A model input.

    Attributes:
        name: The marker's name in the training files.
        detector: Its detector in the training files, which disambiguates a marker that a file has twice.
        aliases: Other accepted spellings of `name`.
        other_detectors: The detectors other than `detector` on which some training files had the marker.
    """

    name: str
    detector: str
    aliases: list[str] = field(default_factory=list)
    other_detectors: list[str] = field(default_factory=list)

    def matches_name(self, name: str) -> bool:
        """Return True if `name` is a spelling of the marker's name, its detector or one of its aliases."""
        spellings = (self.name, self.detector, strip_dye(self.name, self.detector), *self.aliases)
        return make_name_key(name) in map(make_name_key, spellings)

    def is_new_detector(self, channel: Channel) -> bool:
        """Return True if the training files and `channel` both name a detector for the marker, and these differ."""
        if not (_has_detector_name(self) and _has_detector_name(channel)):
            return False
        return _make_detector_key(channel.detector) not in map(
            _make_detector_key, [self.detector, *self.other_detectors]
        )


def parse_aliases(assignments: AliasAssignments | None) -> dict[str, list[str]]:
    """Return the spellings by marker.

    Raises:
        InputError: `bad_option` if an assignment lacks its marker or its spelling.
    """
    if isinstance(assignments, Mapping):
        pairs = [
            (str(marker), spelling) for marker, spellings in assignments.items() for spelling in _list_texts(spellings)
        ]
    else:
        pairs = [text.partition("=")[::2] for text in _list_texts([] if assignments is None else assignments)]
    aliases: dict[str, list[str]] = {}
    for marker, spelling in pairs:
        if not (marker.strip() and spelling.strip()):
            raise InputError("bad_option", f"an alias needs two names, as in {_format_alias_option('MARKER')}.")
        aliases.setdefault(marker.strip(), []).append(spelling.strip())
    return aliases


def _list_texts(texts: object) -> list[str]:
    return list(map(str, texts if isinstance(texts, Iterable) and not isinstance(texts, str) else [texts]))


def match_markers(markers: Sequence[Marker], channels: Sequence[Channel]) -> list[int]:
    """Return the index in `channels` of each marker.

    Raises:
        InputError: `missing_markers` if a marker has no channel; `ambiguous_marker` if a marker matches several
            channels or two markers match the same channel; or `wrong_detector` if a marker's channel is a pulse's
            height where the training files had its area, or the like.
    """
    index = get_channel_index(channels)
    cached_markers, cached_indices = index.last_match
    if cached_markers == list(markers):
        return list(cached_indices)
    candidate_lists = [index.find_candidates(marker) for marker in markers]
    missing_markers = [marker for marker, candidates in zip(markers, candidate_lists, strict=True) if not candidates]
    if missing_markers:
        descriptions = [index.describe_missing_marker(marker) for marker in missing_markers[:MAX_LISTED_MARKERS]]
        if len(missing_markers) > MAX_LISTED_MARKERS:
            descriptions.append(f"{len(missing_markers) - MAX_LISTED_MARKERS} more")
        raise InputError(
            "missing_markers",
            f"the sample lacks the markers {', '.join(descriptions)}. Check that it is the correct tube. If only the "
            f"spelling differs, rename the channel, or pass {_format_alias_option(missing_markers[0].name)}.",
        )
    marker_by_channel: dict[int, Marker] = {}
    for marker, candidates in zip(markers, candidate_lists, strict=True):
        if len(candidates) > 1:
            matches = " and ".join(f"channel {candidate + 1}, {channels[candidate]}" for candidate in candidates)
            raise InputError("ambiguous_marker", f"the marker {marker.name} matches {matches}. Rename one of them.")
        if (other_marker := marker_by_channel.setdefault(candidates[0], marker)) is not marker:
            raise InputError(
                "ambiguous_marker",
                f"the markers {other_marker.name} and {marker.name} both match {channels[candidates[0]]}. "
                "Each marker requires a separate channel.",
            )
        _check_pulse_feature(marker, channels[candidates[0]])
    index.last_match = list(markers), list(marker_by_channel)
    return list(marker_by_channel)


def describe_detector_changes(markers: Sequence[Marker], channels: Sequence[Channel]) -> list[str]:
    """Describe each of `markers` that `channels` has on a detector on which no training file had it."""
    matches = zip(markers, match_markers(markers, channels), strict=True)
    return [
        f"{marker.name} from {channels[index].detector} instead of {marker.detector}"
        for marker, index in matches
        if marker.detector != channels[index].detector and marker.is_new_detector(channels[index])
    ]


def _format_alias_option(marker_name: str) -> str:
    option = format_option("alias", f"{marker_name}=SPELLING")
    return select_remedy(python=f'alias={{"{marker_name}": "SPELLING"}}', cli=option, http=option, mlflow=option)


def _has_detector_name(channel: Channel | Marker) -> bool:
    """Return False for a table's column that is named after its marker alone."""
    return make_name_key(channel.name) != make_name_key(channel.detector)


def _make_detector_key(detector: str) -> str:
    return make_name_key(split_pulse_feature(detector)[0])


def _get_pulse_feature(channel: Channel | Marker) -> str | None:
    """Return `area`, `height` or `width`. The suffix of a name alone, as in the marker `HLA-A`, does not count."""
    feature = split_pulse_feature(channel.detector)[1]
    if feature and (_has_detector_name(channel) or strip_dye(channel.name, channel.detector) != channel.name):
        return feature
    return None


def _check_pulse_feature(marker: Marker, channel: Channel) -> None:
    if marker.detector == channel.detector:
        return
    expected, actual = _get_pulse_feature(marker), _get_pulse_feature(channel)
    if expected and actual and expected != actual:
        raise InputError(
            "wrong_detector",
            f"the marker {marker.name} is a pulse {actual} ({channel.detector}), but the training files had its "
            f"{expected} ({marker.detector}), which is on another scale. Export the {expected} channels.",
        )


class ChannelIndex:
    """A lookup table from normalised marker and detector names to channel indices.

    Attributes:
        keys: The normalised name of each channel.
        last_match: The last markers matched and their channel indices, cached because consecutive samples are
            matched against the same markers.
    """

    def __init__(self, channels: Sequence[Channel]) -> None:
        self._channels = list(channels)
        self.keys = [make_name_key(channel.name) for channel in channels]
        self._by_name: dict[str, list[int]] = defaultdict(list)
        self._by_detector: dict[str, list[int]] = defaultdict(list)
        for index, channel in enumerate(channels):
            self._by_name[self.keys[index]].append(index)
            self._by_detector[make_name_key(channel.detector)].append(index)
        self._has_marker_names = self._by_name != self._by_detector
        for index, channel in enumerate(channels):
            for alias in channel.aliases:
                if index not in self._by_name[make_name_key(alias)]:
                    self._by_name[make_name_key(alias)].append(index)
        self.last_match: tuple[list[Marker], list[int]] = [], []

    def find_candidates(self, marker: Marker) -> list[int]:
        """Return the indices of the channels that match `marker` best."""
        keys = {make_name_key(name) for name in (marker.name, *marker.aliases)}
        indices = sorted({index for key in keys for index in self._by_name.get(key) or self._by_detector.get(key, [])})
        detector = marker.detector
        if not indices:
            indices = self._find_by_stain(marker)
            detector = split_header(detector)[0]
        detector_indices = self._by_detector.get(make_name_key(detector), [])
        # Match by detector alone only if the file names no markers. Otherwise the detector has another stain, or none.
        if not indices and not self._has_marker_names:
            indices = detector_indices
        indices = [index for index in indices if index in detector_indices] or indices
        if len(indices) > 1 and indices[0] in detector_indices:
            indices = [index for index in indices if is_compensated_name(self._channels[index].detector)] or indices
        if len(indices) > 1 and (feature := _get_pulse_feature(marker)):
            indices = [index for index in indices if _get_pulse_feature(self._channels[index]) == feature] or indices
        # Prefer the exact spelling, because mouse genes can differ only by case or punctuation.
        return [index for index in indices if self._channels[index].name == marker.name] or indices

    def _find_by_stain(self, marker: Marker) -> list[int]:
        """Return the channels that match `marker` after the dye or the detector is removed from both names."""
        detector, name = split_header(marker.name)
        stains = [strip_dye(name, detector)] if name else [strip_dye(marker.name, marker.detector)]
        return sorted(
            {index for stain in stains + marker.aliases for index in self._by_stain.get(make_name_key(stain), [])}
        )

    @cached_property
    def _by_stain(self) -> dict[str, list[int]]:
        indices = defaultdict(list)
        for index, channel in enumerate(self._channels):
            has_separator = not channel.name.isalnum()  # Most gene names have none, and the patterns are slow.
            stain = strip_dye(channel.name, channel.detector) if has_separator else channel.name
            # A model in format 1 has U+FFFD for each byte of a name that was not UTF-8.
            lossy_name = channel.name.encode("latin-1", "replace").decode(errors="replace")
            for key in {make_name_key(stain), make_name_key(lossy_name if "\ufffd" in lossy_name else stain)}:
                indices[key].append(index)
        return indices

    def match_keys(self, keys: Container[str]) -> dict[int, str]:
        """Return the channels whose name, or else an alias or the detector, is in `keys`, each with that key."""
        matches = {}
        for index, channel in enumerate(self._channels):
            if self.keys[index] in keys:
                matches[index] = self.keys[index]
            elif channel.marker or channel.aliases:
                other_keys = map(make_name_key, (*channel.aliases, channel.detector))
                if key := next((key for key in other_keys if key in keys), None):
                    matches[index] = key
        return matches

    def was_built_from(self, channels: Sequence[Channel]) -> bool:
        return self._channels == list(channels)

    def has_channel(self, name: str) -> bool:
        return bool(self.find_candidates(Marker(name, name)))

    def describe_missing_marker(self, marker: Marker) -> str:
        """Return the name of `marker`, with the channels that have a similar name or the same detector."""
        similar_keys = difflib.get_close_matches(make_name_key(marker.name), self._by_name, n=2, cutoff=0.7)
        indices = [self._by_name[key][0] for key in similar_keys]
        indices += self._by_detector.get(make_name_key(marker.detector), [])
        suggestions = " or ".join(str(self._channels[index]) for index in dict.fromkeys(indices))
        return f"{marker.name} [nearest: {suggestions}]" if indices else marker.name


_recent_indexes: deque[ChannelIndex] = deque(maxlen=2)


def get_channel_index(channels: Sequence[Channel]) -> ChannelIndex:
    """Return a cached index of `channels`.

    A cohort's samples have equal channels. The cache is searched by equality, because hashing 60,000 genes takes
    longer than scoring a sample.
    """
    index = next((index for index in _recent_indexes.copy() if index.was_built_from(channels)), None)
    if index is None:
        index = ChannelIndex(channels)
        _recent_indexes.append(index)
    return index
