"""Output paths of reports and exports. A case ID is arbitrary text, and cannot escape the output directory."""

import re
from collections.abc import Iterable
from pathlib import Path

from cytoserve.errors import InputError, format_option
from cytoserve.files import write_file

MAX_STEM_BYTES = 160
_SAMPLE_SUFFIX_PATTERN = re.compile(r"(?i)\.(fcs|lmd|h5ad|csv|tsv|txt|parquet|arrow)(\.gz)?$")


class OutputWriter:
    """Writes the reports and exports of one run under unique file names.

    Args:
        output_path: The output directory or, for a single case, the path of an HTML file.
        case_count: The number of cases in the run.
        input_paths: The files that must not be overwritten.

    Raises:
        InputError: `bad_option` if `output_path` is an HTML file and `case_count` exceeds 1.
    """

    def __init__(self, output_path: Path, case_count: int, input_paths: Iterable[Path]) -> None:
        is_html_file = output_path.suffix.lower() in (".html", ".htm")
        if is_html_file and case_count > 1:
            raise InputError(
                "bad_option",
                f"{format_option('out', str(output_path))} is a single HTML file, but there are {case_count} cases. "
                "Specify a directory.",
            )
        self._report_path = output_path if is_html_file else None
        self._output_directory = output_path.parent if is_html_file else output_path
        self._input_paths = {path.resolve() for path in input_paths}
        self._reserved_stems = set[str]()

    def reserve_stem(self, name: str) -> str:
        """Return a sanitised file stem for `name` that is unique in this run under case-insensitive comparison."""
        sanitised_name = re.sub(r"[^\w.+-]+", "_", _SAMPLE_SUFFIX_PATTERN.sub("", name)).strip("._-") or "case"
        base_stem = sanitised_name.encode()[:MAX_STEM_BYTES].decode(errors="ignore")
        stem = base_stem
        copy_number = 1
        while stem.casefold() in self._reserved_stems:
            copy_number += 1
            stem = f"{base_stem}_{copy_number}"
        self._reserved_stems.add(stem.casefold())
        return stem

    def check_existing_report(self, stem: str, input_digests: Iterable[str]) -> None:
        """Raise `output_exists` if the directory has a report named `stem` that lacks any of `input_digests`."""
        path = self._get_report_path(stem)
        if self._report_path is None and path.is_file():
            content = path.read_bytes()
            if not all(digest.encode() in content for digest in input_digests):
                raise InputError(
                    "output_exists",
                    f"{path} is the report of other files. Set {format_option('out')} to another directory, or "
                    f"replace it with {format_option('overwrite', True)}.",
                )

    def write_report(self, stem: str, content: bytes) -> Path:
        """Write `content` to the requested HTML file or to `<stem>.report.html`, and return the path."""
        return self._write_output(self._get_report_path(stem), content)

    def write_export(self, stem: str, suffix: str, content: bytes) -> Path:
        """Write `content` to `<stem>.<suffix>` in the output directory, and return the path."""
        return self._write_output(self._output_directory / f"{stem}.{suffix}", content)

    def _get_report_path(self, stem: str) -> Path:
        return self._report_path or self._output_directory / f"{stem}.report.html"

    def _write_output(self, path: Path, content: bytes) -> Path:
        if path.resolve() in self._input_paths:
            raise InputError(
                "bad_option",
                f"The output would overwrite the input file {path}. Set {format_option('out')} to another directory.",
            )
        return write_file(path, content)
