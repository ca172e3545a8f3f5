"""Terminal output. Labels, markers and file names are user input, so none is interpreted as markup or escapes."""

import sys
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from cytoserve.errors import CytoserveError
from cytoserve.models.findings import Table
from cytoserve.workflows.reporter import ProgressCallback, Reporter

LINE_WIDTH = 110
MAX_PRINTED_MARKERS = 5
UNLIMITED_WIDTH = 100_000
REFERENCE_NAMES = {"cohort": "the training cohort", "diagnostic": "the patient's diagnostic sample"}


class ConsoleReporter(Reporter):
    """Prints a workflow's messages and progress on standard error."""

    def report_notice(self, text: str) -> None:
        print_message(text, stderr=True)

    def report_warning(self, text: str) -> None:
        print_message(f"Warning: {text}", stderr=True)

    @contextmanager
    def track_progress(self, description: str) -> Iterator[ProgressCallback]:
        from rich import progress
        from rich.console import Console

        columns = [
            progress.TextColumn(description),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeElapsedColumn(),
        ]
        with progress.Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bar:
            task_id = bar.add_task(description, total=None)
            yield lambda finished, total: bar.update(task_id, completed=finished, total=total)


def print_message(text: str = "", stderr: bool = False) -> None:
    """Print `text` with control characters replaced. Notices go to `stderr`, so that they never mix with results."""
    stream = sys.stderr if stderr else sys.stdout
    encoding = stream.encoding or "utf-8"
    print(
        _replace_control_characters(text).encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True
    )


def print_error(error: CytoserveError) -> None:
    """Print the code and the message of `error` on standard error."""
    print_message(f"Error ({error.code}): {error.message}", stderr=True)


def print_table(rows: Iterable[Sequence[object]], indent: str = "") -> None:
    """Print `rows` in left-aligned columns, without wrapping, so that each row is one line for `grep`."""
    from rich.console import Console
    from rich.table import Table as RichTable
    from rich.text import Text

    table = RichTable.grid(padding=(0, 2))
    for row in rows:
        table.add_row(*(Text(_replace_control_characters(str(cell))) for cell in row))
    for line in Console(width=UNLIMITED_WIDTH).render_lines(table, pad=False):
        print_message(indent + "".join(segment.text for segment in line).rstrip())


def print_titled_table(table: Table) -> None:
    """Print the title, the rows and the caption of `table`, after an empty line."""
    from cytoserve.reports.model.explanation import format_table_rows

    print_message(f"\n{table.title}")
    print_table(format_table_rows(table), "  ")
    for line in textwrap.wrap(table.caption, LINE_WIDTH):
        print_message(f"  {line}")


def format_with_interval(metrics: Mapping[str, float], name: str, number_format: str = ".3f") -> str:
    """Return the metric `name` as `0.90 (0.80 to 0.95)`."""
    value, low, high = (format(metrics[name + suffix], number_format) for suffix in ("", "_low", "_high"))
    return f"{value} ({low} to {high})"


def print_result(result: dict[str, Any]) -> None:
    """Print the output of `Result.to_dict` for people."""
    prediction, model, samples = result["prediction"], result["model"], result["samples"]
    top_class = max(prediction["probabilities"], key=prediction["probabilities"].get)
    label_text = _format_label(prediction, top_class, result["burden"]["status"] if result["burden"] else None)
    print_message(f"{result['case']}: {label_text}, by {model['name']}/{model['version']}")
    rows = [("cells scored", ", ".join(f"{sample['scored']:,} of {sample['events']:,}" for sample in samples))]
    for sample in samples:
        if len(sample["cleanup"]) > 1:
            counts = ", ".join(f"{step} {count:,}" for step, count in sample["cleanup"].items())
            rows.append((f"{sample['tube'] or 'events'} left after", counts))
    if prediction["interval"]:
        low, high = prediction["interval"][top_class]
        rows.append(("95% interval", f"{low:.3f} to {high:.3f} for {top_class}"))
    if result["missing_visits"]:
        rows.append(("missing visits", ", ".join(result["missing_visits"])))
    if result["burden"] is not None:
        rows += _format_burden(result["burden"])
    if len(samples) > 1 and (tubes := [sample["tube"] for sample in samples if "diagnostic_sha256" in sample]):
        rows.append(("diagnostic sample", f"used in tube {', '.join(map(str, dict.fromkeys(tubes)))}"))
    importances = list(result["marker_importances"].items())[:MAX_PRINTED_MARKERS]
    rows.append(("markers", ", ".join(f"{marker} {importance:+z.2f}" for marker, importance in importances)))
    rows += [("REVIEW", flag["message"]) for flag in result["quality"]["flags"]]
    # Importing rich for `print_table` would add a tenth to the time of a cold `predict`.
    name_width = max(len(name) for name, _ in rows)
    for name, value in rows:
        print_message(f"  {name:<{name_width}}  {value}".rstrip())


def get_display_label(label: str, classes: Iterable[str], burden_status: str | None) -> str:
    """Return the label as a report shows it: `not detected` replaces the first of `classes` for a negative burden."""
    return "not detected" if burden_status == "not_detected" and label == next(iter(classes)) else label


def _format_label(prediction: dict[str, Any], top_class: str, burden_status: str | None) -> str:
    probabilities = prediction["probabilities"]
    label = get_display_label(prediction["label"], probabilities, burden_status)
    if label != top_class and len(set(probabilities.values())) == 1:
        return label
    prefix = "" if label == top_class else f"{top_class} with "
    suffix = "" if prediction["calibrated"] else ", not calibrated"
    return f"{label} ({prefix}probability {min(probabilities[top_class], 0.999):.3f}{suffix})"


def _format_burden(burden: dict[str, Any]) -> list[tuple[str, str]]:
    if burden["status"] == "uncalibrated":
        return [("mean cell score", f"{burden['fraction']:.3%}")]
    text = burden["status"].replace("_", " ")
    if burden["status"] != "inadequate":
        low, high = burden["interval"]
        counts = f"{burden['cells']:,} of {burden['denominator']:,} cells"
        text += f": {burden['fraction']:.4%}, {counts} (95% interval {low:.4%} to {high:.4%})"
    limits = f"blank {burden['lob']:.4%}, detection {burden['lod']:.4%}, quantification {burden['lloq']:.4%}"
    return [("burden", text), ("limits", limits), ("reference", REFERENCE_NAMES[burden["reference"]])]


def _replace_control_characters(text: str) -> str:
    return "".join(character if character.isprintable() or character == "\n" else "\ufffd" for character in text)
