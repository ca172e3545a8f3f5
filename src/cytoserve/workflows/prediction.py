"""Predicts many cases: on threads, in other processes, or on a Ray cluster."""

import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import batched, chain
from pathlib import Path
from typing import Any, ClassVar

from cytoserve.data.case import Case
from cytoserve.data.manifest.cases import RowGroup
from cytoserve.engine.backends.devices import choose_device
from cytoserve.engine.predictor import Predictor
from cytoserve.engine.uncertainty import require_variance
from cytoserve.errors import InputError, format_option
from cytoserve.parallel import get_thread_count, run_parallel, use_ray_cluster
from cytoserve.registry.client import Registry
from cytoserve.reports.exports.case_table import build_case_row, check_table_path, write_case_table
from cytoserve.reports.exports.cell_scores import get_score_paths, write_scores
from cytoserve.workflows.cases import CaseList, name_case_in_error

SMALL_FILE_BYTES = 2 << 20
"""Most of the time for such a file is spent holding the GIL, so threads do not help."""
MIN_FILES_FOR_PROCESSES = 400
CASES_PER_BATCH = 25

type CaseRecord = dict[str, Any]
"""`Result.to_dict()`, or the `case` and its `error`."""


def predict_cases(
    predictor: Predictor,
    cases: CaseList,
    *,
    out: Path | None = None,
    cells: Path | None = None,
    variance: bool = False,
    ray: str | None = None,
) -> Iterator[CaseRecord]:
    """Yield the record of each case in order. An invalid case does not stop the others.

    Args:
        predictor: A registered model.
        cases: The cases.
        out: A CSV or xlsx file, which gets a row for each case after the last one.
        cells: A directory, which gets a Parquet file of each sample's cell scores.
        variance: Whether those files include each score's variance.
        ray: The address of a Ray cluster.
    """
    if ray is not None and not cases.has_sample_files:
        raise InputError(
            "bad_option", f"{format_option('ray')} needs a file for each sample. Omit it for an h5ad cohort."
        )
    if variance:
        if cells is None:
            raise InputError(
                "bad_option", f"{format_option('variance')} adds a column to the files of {format_option('cells')}."
            )
        require_variance(predictor.card)
    files = [row.file for group in cases.groups for row in group.rows if "file" not in row.cell_errors]
    score_paths = {} if cells is None else get_score_paths(files, cells, cases.input_paths)
    task = _PredictionTask(cases.read_case, variance, score_paths)
    if out is not None:
        check_table_path(out, cases.input_paths, "out")
    rows = []
    with use_ray_cluster(ray):
        for record, group in zip(
            _dispatch_cases(task, predictor, cases.groups, ray is not None), cases.groups, strict=True
        ):
            rows.append(build_case_row(record, [row.file for row in group.rows], predictor.card.classes))
            yield record
    if out is not None:
        write_case_table(rows, out)


class _PicklablePredictor:
    """Carries a model to a worker process, which may have no access to the registry, and loads it there once."""

    _loaded: ClassVar[dict[uuid.UUID, Predictor]] = {}

    def __init__(self, predictor: Predictor) -> None:
        registry = Registry()
        self._identity = predictor.identity
        self._key = uuid.uuid4()
        self._model = registry.fetch_model(registry.resolve_version(f"{self._identity.name}/{self._identity.version}"))

    def get_predictor(self) -> Predictor:
        if self._key not in self._loaded:
            predictor = Predictor.from_model(self._model, None, self._identity.name, self._identity.version)
            _PicklablePredictor._loaded = {self._key: predictor}
        return self._loaded[self._key]


@dataclass(frozen=True)
class _PredictionTask:
    read_case: Callable[[RowGroup], Case]
    variance: bool
    score_paths: dict[Path, Path]

    def predict_batch(self, model: _PicklablePredictor, groups: Sequence[RowGroup]) -> list[CaseRecord]:
        return [self.predict_group(model.get_predictor(), group) for group in groups]

    def predict_group(self, predictor: Predictor, group: RowGroup) -> CaseRecord:
        try:
            case = self.read_case(group)
            result = predictor.predict_case(case, sha256=True, variance=self.variance)
            if self.score_paths:
                files = {member.sample.name: row.file for member, row in zip(case.samples, group.rows, strict=True)}
                for sample in result.samples:
                    write_scores(sample, self.score_paths[files[sample.source]])
        except InputError as error:
            return {"case": group.id, **name_case_in_error(group, error).to_dict()}
        return result.to_dict()


def _dispatch_cases(
    task: _PredictionTask, predictor: Predictor, groups: Sequence[RowGroup], on_cluster: bool
) -> Iterator[CaseRecord]:
    prefers_processes = _has_many_small_files(groups) and get_thread_count() > 1 and choose_device() == "cpu"
    if not (on_cluster or prefers_processes):
        return run_parallel(
            (partial(task.predict_group, predictor, group) for group in groups), len(groups), prefer="threads"
        )
    model = _PicklablePredictor(predictor)
    batches = list(batched(groups, CASES_PER_BATCH if prefers_processes else 1, strict=False))
    return chain.from_iterable(
        run_parallel((partial(task.predict_batch, model, batch) for batch in batches), len(batches))
    )


def _has_many_small_files(groups: Sequence[RowGroup]) -> bool:
    sizes = [file.stat().st_size for file in {row.file for group in groups for row in group.rows} if file.is_file()]
    return len(sizes) >= MIN_FILES_FOR_PROCESSES and sum(sizes) < SMALL_FILE_BYTES * len(sizes)
