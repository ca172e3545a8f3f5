"""A family's explanation of a model, as plain data that is stored in the card and rendered without torch.

Findings are sent to MLflow, so they must not name a subject or a file. Numbers must be finite built-in types.
"""

from dataclasses import asdict, dataclass, field
from typing import Any

type Value = bool | int | float | str | None
CLASS_COLUMN = "class"
"""The name of a table column of class indices. They are rendered as class names, which a family does not have."""


@dataclass(frozen=True)
class Table:
    """A table whose rows each have one value per column."""

    title: str
    columns: list[str]
    rows: list[list[Value]]
    caption: str = ""


@dataclass(frozen=True)
class HeatMap:
    """A labelled matrix.

    Attributes:
        values: [rows, columns].
        unit: The label of the colour scale.
        bars: Bar charts to draw beside the map, by title, each with one value per row.
    """

    title: str
    rows: list[str]
    columns: list[str]
    values: list[list[float]]
    unit: str
    bars: dict[str, list[float]] = field(default_factory=dict)


@dataclass(frozen=True)
class Curves:
    """A line chart.

    Attributes:
        horizontal: The label of the x axis.
        vertical: The label of the y axis.
        positions: The x coordinates.
        lines: The y coordinates of each line, by name, with one value per position.
    """

    title: str
    horizontal: str
    vertical: str
    positions: list[float]
    lines: dict[str, list[float]]


@dataclass(frozen=True)
class Findings:
    """Everything that a family reports about one tube's network.

    Attributes:
        notes: Human-readable sentences, with the most important limitation first.
        facts: The content of the notes in machine-readable form. It appears only in JSON output.
    """

    notes: list[str] = field(default_factory=list)
    facts: dict[str, Value | list[str]] = field(default_factory=dict)
    tables: list[Table] = field(default_factory=list)
    heat_maps: list[HeatMap] = field(default_factory=list)
    curves: list[Curves] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON-serialisable form for `Fit.findings`."""
        return asdict(self)
