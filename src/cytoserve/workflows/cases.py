"""Finds the cases for a model to predict: one for each file, or those of a manifest."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from cytoserve.data.case import Case, CaseSample
from cytoserve.data.io.directories import is_sample_directory
from cytoserve.data.io.reading import read_sample
from cytoserve.data.manifest.cases import RowGroup, group_cases, read_case
from cytoserve.data.manifest.files import filter_sample_files, list_files
from cytoserve.data.manifest.reading import (
    MANIFEST_ERROR_HEADING,
    Manifest,
    ManifestOptions,
    ManifestSource,
    Row,
    read_manifest,
)
from cytoserve.data.sample import Aliases
from cytoserve.errors import InputError, format_option, prefix_errors, raise_if_errors
from cytoserve.models.card import ModelCard
from cytoserve.workflows.reporter import Reporter


@dataclass(frozen=True)
class CaseList:
    """Cases whose samples have not been read yet.

    Attributes:
        groups: The rows of each case.
        read_case: Reads the samples of one of `groups`. It can be pickled if `has_sample_files` is set.
        input_paths: The manifest and the sample files, which no output may overwrite.
        has_sample_files: Whether each sample is a file that another process can read.
        subject_count: The number of subjects that a manifest names, or None if the subjects are unknown.
    """

    groups: list[RowGroup]
    read_case: Callable[[RowGroup], Case]
    input_paths: list[Path]
    has_sample_files: bool = True
    subject_count: int | None = None

    @classmethod
    def from_paths(
        cls, paths: Sequence[Path], covariates: Mapping[str, str], compensated: bool, reporter: Reporter
    ) -> CaseList:
        """Make a case of each file in `paths`, and of each sample in and under each directory."""
        groups = []
        for path in paths:
            case_ids, errors = {path: path.name}, []
            if path.is_dir() and not is_sample_directory(path):
                files = list_files(path)
                sample_files = filter_sample_files(files)
                if skipped_count := len(files) - len(sample_files):
                    reporter.report_notice(
                        f"{path}: {skipped_count} text or output files are left out. Name any that are samples."
                    )
                if sample_files:
                    case_ids = {file: file.relative_to(path).as_posix() for file in sample_files}
                else:
                    errors = [f"the directory {path} holds no samples. Check the path."]
            groups += [
                RowGroup(case_id, [Row(0, file, case_id, covariates=dict(covariates))], errors)
                for file, case_id in case_ids.items()
            ]
        read_group = partial(read_case, read_sample=partial(read_sample, compensated=compensated))
        return cls(groups, read_group, [group.rows[0].file for group in groups])

    @classmethod
    def from_manifest(cls, path: Path, options: ManifestOptions, card: ModelCard) -> CaseList:
        """Group the rows of an unlabelled manifest. An invalid row fails only its case, when that is read."""
        manifest = read_model_manifest(path, options, card, labelled=False)
        with prefix_errors(manifest.name):
            raise_if_errors("bad_manifest", MANIFEST_ERROR_HEADING, manifest.column_errors)
        groups = group_cases(manifest.rows, bool(card.visits))
        input_paths = [path, *(file for row in manifest.rows for file in row.input_paths)]
        subject_count = len({row.subject for row in manifest.rows}) if "subject" in manifest.columns else None
        read_group = partial(read_case, read_sample=manifest.read_sample)
        return cls(groups, read_group, input_paths, manifest.has_sample_files, subject_count)

    def add_diagnostic(self, arguments: Sequence[str], compensated: bool) -> CaseList:
        """Return a copy in which every case has the diagnostic samples in `arguments`, each `FILE` or `TUBE=FILE`.

        Raises:
            InputError: `bad_option` if the manifest has several subjects or a diagnostic_file column, or any error of
                reading a file.
        """
        option = format_option("diagnostic")
        if any(row.diagnostic_file or row.diagnostic_error for group in self.groups for row in group.rows):
            raise InputError("bad_option", f"the manifest has a diagnostic_file column. Omit {option}.")
        if self.subject_count is not None and self.subject_count > 1:
            raise InputError(
                "bad_option",
                f"{option} is one patient's sample, and the manifest has {self.subject_count} subjects. Add a "
                "diagnostic_file column instead.",
            )
        files = list(map(_parse_diagnostic_argument, arguments))
        _read_diagnostic_samples(files, compensated)  # An unreadable file is then reported once, not for each case.
        return replace(
            self,
            read_case=partial(_read_case_with_diagnostic, self.read_case, files, compensated),
            input_paths=[*self.input_paths, *(path for path, _ in files)],
        )

    def add_aliases(self, aliases: Aliases) -> CaseList:
        """Return a copy in which every sample has the other spellings of markers in `aliases`."""
        return replace(self, read_case=partial(_read_case_with_aliases, self.read_case, aliases)) if aliases else self


def read_model_manifest(source: ManifestSource, options: ManifestOptions, card: ModelCard, labelled: bool) -> Manifest:
    """Read a manifest of new cases, with the covariates and the sample column that the model was trained with."""
    covariates = [covariate.name for covariate in card.covariates]
    sample_column = card.tubes[0].panel.expression.sample_column
    manifest = read_manifest(source, options, covariates, labelled=labelled, sample_column=sample_column)
    return replace(manifest, aliases=options.aliases)


def name_case_in_error(group: RowGroup, error: InputError) -> InputError:
    """Return `error`, with the case's id in front of its message if the message lacks it."""
    return error if group.id in error.message else InputError(error.code, f"{group.id}: {error.message}")


def _parse_diagnostic_argument(text: str) -> tuple[Path, str | None]:
    """Return the path and the tube in `FILE` or `TUBE=FILE`. The name of an existing file can contain `=`."""
    tube, separator, path = text.partition("=")
    return (Path(path), tube) if separator and not Path(text).exists() else (Path(text), None)


def _read_diagnostic_samples(files: Sequence[tuple[Path, str | None]], compensated: bool) -> list[CaseSample]:
    return [CaseSample(read_sample(path, compensated=compensated), tube) for path, tube in files]


def _read_case_with_diagnostic(
    read_group: Callable[[RowGroup], Case], files: Sequence[tuple[Path, str | None]], compensated: bool, group: RowGroup
) -> Case:
    return replace(read_group(group), diagnostic=_read_diagnostic_samples(files, compensated))


def _read_case_with_aliases(read_group: Callable[[RowGroup], Case], aliases: Aliases, group: RowGroup) -> Case:
    return read_group(group).add_aliases(aliases)
