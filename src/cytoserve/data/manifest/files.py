"""Locates the sample that a manifest's cell names, by path or by sample id. An ambiguous match is an error."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path, PureWindowsPath
from typing import Protocol

from cytoserve.data.io.directories import is_sample_directory
from cytoserve.data.io.reading import read_sample, split_data_set
from cytoserve.data.manifest.values import make_text_key
from cytoserve.data.sample import Sample
from cytoserve.errors import InputError, LimitError, format_option

TEXT_SUFFIXES = (".csv", ".tsv", ".txt", ".csv.gz", ".tsv.gz")
SAMPLE_SUFFIXES = (
    ".fcs",
    ".lmd",
    ".parquet",
    ".arrow",
    ".feather",
    ".h5ad",
    ".h5",
    ".zarr",
    ".mtx",
    ".mtx.gz",
    *TEXT_SUFFIXES,
)
MAX_DIRECTORY_ENTRIES = 500_000
MAX_LISTED_FILES = 8
MIN_INFIX_ID_DIGITS = 5
"""A shorter numeric id must start the file name. Elsewhere in the name it could be a date, a well or a tube."""


class SampleLocator(Protocol):
    """Maps the cells of a manifest's `file` column to samples.

    Every sample is identified by a path. The path is virtual if the sample has no separate file.
    """

    directory: Path

    def is_sample_id(self, cell: str) -> bool:
        """Return True if `cell` is a sample id, and False if it is a path."""

    def find_file(self, cell: str, hints: Sequence[str] = ()) -> Path:
        """Return the path of the sample that `cell` names.

        Args:
            cell: A path or a sample id.
            hints: The row's tube and visit, which select among several files with the same id.

        Raises:
            InputError: `file_not_found` or `ambiguous_file`.
        """

    def find_unlisted_files(self, listed_files: Sequence[Path]) -> list[Path]:
        """Return the sample files under `directory` that are not in `listed_files`."""

    def read_sample(self, file: Path) -> Sample:
        """Read the sample at a path that `find_file` returned."""


def list_files(directory: Path) -> list[Path]:
    """Return the sorted, non-hidden files under `directory` whose suffix is in `SAMPLE_SUFFIXES`.

    A subdirectory that is one sample, such as a zarr store, is listed instead of its files.
    """
    files = []
    entry_count = 0
    for parent, subdirectories, names in os.walk(directory):
        entry_count += len(subdirectories) + len(names)
        if entry_count > MAX_DIRECTORY_ENTRIES:
            raise LimitError(
                "too_large",
                f"{directory} contains over {MAX_DIRECTORY_ENTRIES:,} entries. Name the subdirectory with the samples.",
            )
        subdirectories[:] = [name for name in subdirectories if not name.startswith((".", "__MACOSX"))]
        sample_directories = [name for name in subdirectories if is_sample_directory(Path(parent, name))]
        subdirectories[:] = [name for name in subdirectories if name not in sample_directories]
        files += [Path(parent, name) for name in sample_directories]
        files += [Path(parent, name) for name in names if name.lower().endswith(SAMPLE_SUFFIXES) and name[0] != "."]
    return sorted(files)


def filter_sample_files(files: Sequence[Path]) -> list[Path]:
    """Exclude cytoserve's outputs and, if any file is binary, the text files, which are then manifests and notes."""
    files = _exclude_outputs(files)
    return [file for file in files if not file.name.lower().endswith(TEXT_SUFFIXES)] or files


class FileLocator:
    """The `SampleLocator` for files under a directory.

    Args:
        manifest_path: The manifest's file, which is never a sample, or None for an in-memory manifest.
        directory: The samples' directory. It defaults to the manifest's directory, or to the working directory.
    """

    def __init__(self, manifest_path: Path | None, directory: Path | None) -> None:
        if directory is not None and not directory.is_dir():
            raise InputError(
                "file_not_found", f"{format_option('files', str(directory))} is not a directory. Check the path."
            )
        self._manifest_path = manifest_path
        self.directory = directory or (manifest_path.parent if manifest_path else Path.cwd())

    def is_sample_id(self, cell: str) -> bool:
        return not (split_data_set(cell)[0].lower().endswith(SAMPLE_SUFFIXES) or "/" in cell)

    def find_file(self, cell: str, hints: Sequence[str] = ()) -> Path:
        name, data_set_suffix = split_data_set(cell)
        matches = self._match_path(cell)
        if not matches and not name.lower().endswith(SAMPLE_SUFFIXES):
            matches = self._match_id(cell, hints)
        if data_set_suffix:  # `S1#2` is either an id, or data set 2 of `S1.fcs`.
            matches = [*matches, *(Path(f"{file}{data_set_suffix}") for file in self._match_path(name))]
        if len(matches) > 1:
            matches = _exclude_outputs(matches)
        if len(matches) == 1:
            return matches[0]
        if matches:
            file_list = ", ".join(os.path.relpath(file, self.directory) for file in matches[:MAX_LISTED_FILES])
            remedy = "Use the file's path" if hints else "Use the file's path, or add a `tube` column if they are tubes"
            raise InputError("ambiguous_file", f"{cell} could be any of {file_list}. {remedy}.")
        if padded_files := self._match_ignoring_zeros(name):
            file_list = " or ".join(os.path.relpath(file, self.directory) for file in padded_files[:MAX_LISTED_FILES])
            raise InputError(
                "file_not_found",
                f"{cell}: there is no such file in {self.directory}. It may be {file_list}, because spreadsheets drop "
                "leading zeros. If so, format the column as text and restore the zeros.",
            )
        raise InputError(
            "file_not_found",
            f"{cell}: there is no such file in {self.directory}. Check the name, or set the samples' directory with "
            f"{format_option('files')}.",
        )

    def find_unlisted_files(self, listed_files: Sequence[Path]) -> list[Path]:
        listed_paths = {Path(name).resolve() for file in listed_files for name in (file, split_data_set(str(file))[0])}
        return [file for file in filter_sample_files(self._files) if file.resolve() not in listed_paths]

    def read_sample(self, file: Path) -> Sample:
        return read_sample(file)

    def _match_path(self, text: str) -> list[Path]:
        for spelling in (text, text.replace("\\", "/")):
            if (self.directory / spelling).is_file() or is_sample_directory(self.directory / spelling):
                return [self.directory / spelling]
        path = PureWindowsPath(text)
        if not path.parts:
            return []
        *parents, name = [make_text_key(part) for part in path.parts]
        matches_by_depth: dict[int, list[Path]] = defaultdict(list)
        for file in self._files_by_name.get(name, []):
            local_parents = [make_text_key(part) for part in file.relative_to(self.directory).parts[:-1]]
            depth = min(len(local_parents), len(parents))
            # A path from another machine ends with the local path. A relative path is a suffix of the local path.
            if path.drive and local_parents == parents[len(parents) - depth :]:
                matches_by_depth[depth].append(file)
            elif not path.anchor and local_parents[len(local_parents) - depth :] == parents:
                matches_by_depth[0].append(file)
        return matches_by_depth[max(matches_by_depth)] if matches_by_depth else []

    def _match_id(self, text: str, hints: Sequence[str]) -> list[Path]:
        id_tokens = _tokenise(text)
        if not id_tokens:
            return []
        allows_infix = not all(map(str.isdigit, id_tokens)) or len("".join(id_tokens)) >= MIN_INFIX_ID_DIGITS
        matches = [
            (file, tokens)
            for file, tokens in self._files_by_token.get(id_tokens[0], [])
            if (_contains_run(tokens, id_tokens) if allows_infix else tokens[: len(id_tokens)] == id_tokens)
        ]
        for hint in hints:
            matches = [(file, tokens) for file, tokens in matches if _contains_run(tokens, _tokenise(hint))] or matches
        return [file for file, _ in matches]

    def _match_ignoring_zeros(self, name: str) -> list[Path]:
        """Return the files that the number `name` would match if it had leading zeros."""
        number = _get_stem(Path(name)) if name.lower().endswith(SAMPLE_SUFFIXES) else make_text_key(name)
        if not number.isdigit():
            return []
        padded_ids = (token for token in self._files_by_token if token != number and token.lstrip("0") == number)
        return sorted({file for padded_id in padded_ids for file in self._match_id(padded_id, ())})

    @cached_property
    def _files(self) -> list[Path]:
        files = list_files(self.directory)
        if self._manifest_path is None:
            return files
        manifest_path = self._manifest_path.resolve()
        return [file for file in files if file.name != manifest_path.name or file.resolve() != manifest_path]

    @cached_property
    def _files_by_name(self) -> dict[str, list[Path]]:
        index = defaultdict(list)
        for file in self._files:
            for name in (file.name, _get_stem(file)):
                index[make_text_key(name)].append(file)
        return index

    @cached_property
    def _files_by_token(self) -> dict[str, list[tuple[Path, list[str]]]]:
        index = defaultdict(list)
        for file in filter_sample_files(self._files):
            tokens = _tokenise(_get_stem(file))
            for token in set(tokens):
                index[token].append((file, tokens))
        return index


def _exclude_outputs(files: Sequence[Path]) -> list[Path]:
    """Exclude exports and cell score files, which are named after their samples, unless no other file remains."""
    return [file for file in files if not _is_output(file)] or list(files)


def _is_output(file: Path) -> bool:
    if file.suffix != ".parquet":
        return file.stem.endswith(".scored")
    import pyarrow.parquet as pq

    with suppress(OSError, ValueError):
        return set(pq.read_schema(file).names) <= {"score", "variance"}
    return False


def _get_stem(file: Path) -> str:
    return Path(file.name.removesuffix(".gz")).stem


def _tokenise(text: str) -> list[str]:
    return re.findall(r"(?:[^\W_]|\+|(?<=\d)\.(?=\d))+", make_text_key(text))


def _contains_run(tokens: Sequence[str], run: Sequence[str]) -> bool:
    return any(tokens[start : start + len(run)] == run for start in range(len(tokens)))
