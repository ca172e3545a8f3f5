"""The format-independent form of a manifest's source."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from cytoserve.data.io.spreadsheet import Grid
from cytoserve.data.manifest.files import SampleLocator

type LocationType = Literal["line", "row", "sample"]
"""What messages call a row of a file, of a DataFrame and of an AnnData cohort, respectively."""


@dataclass(frozen=True, kw_only=True)
class ManifestTable:
    """A manifest's source as rows of strings.

    Attributes:
        grid: The title rows, the header and the records.
        locator: Maps the cells of the `file` column to samples.
        header_index: The index of the header in `grid.lines`.
        location_type: What messages call a row.
        location_ids: What messages show instead of a line number, by line number.
        inferred_columns: The headers that the source determines for roles, which override the options.
        errors: Error messages about entire columns.
        has_sample_files: See `Manifest`.
        version_stamp: See `Manifest`.
    """

    grid: Grid
    locator: SampleLocator
    header_index: int = 0
    location_type: LocationType = "line"
    location_ids: Mapping[int, str] = field(default_factory=dict)
    inferred_columns: dict[str, str] = field(default_factory=dict)
    errors: list[str] = field(default_factory=list)
    has_sample_files: bool = True
    version_stamp: int = 0


def make_unique_stamp() -> int:
    """Return a random version stamp for in-memory samples, which have no modification time or stable identity."""
    return secrets.randbits(128)
