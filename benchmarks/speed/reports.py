"""The time to produce a case report from the bytes of an input file."""

import io
from collections.abc import Sequence
from functools import partial

from matplotlib.figure import Figure

import cytoserve
from benchmarks.speed import interfaces
from benchmarks.speed.models import ModelSpec
from benchmarks.speed.reference.model import read_compensated
from benchmarks.speed.reference.script import load_reference_model
from benchmarks.speed.simulation import simulate_file
from benchmarks.speed.timing import Workload, compare_workloads, print_comparison, print_table_header
from cytoserve.data.case import Case, CaseSample
from cytoserve.data.io.reading import read_sample
from cytoserve.engine.predictor import Predictor
from cytoserve.reports.case.page import render_case_report
from cytoserve.reports.case.samples import build_report_samples

PLOTTED_CELL_COUNT = 10_000


def render_reference_report(model_name: str, content: bytes) -> bytes:
    """Return one PNG of four dot plots of a subsample of the cells, coloured by score."""
    scores = load_reference_model(model_name).predict([content], include_scores=True)["scores"]
    events = read_compensated(content)
    figure = Figure((10, 10))
    stride = max(1, len(scores) // PLOTTED_CELL_COUNT)
    for plot_index, axes in enumerate(figure.subplots(2, 2).flat):
        axes.scatter(*events[::stride, 2 * plot_index : 2 * plot_index + 2].T, s=1, c=scores[::stride])
    figure.savefig(file := io.BytesIO())
    return file.getvalue()


def render_cytoserve_report(predictor: Predictor, content: bytes) -> bytes:
    case = Case([CaseSample(read_sample(content))])
    result = predictor.predict_case(case, sha256=True)
    return render_case_report(predictor.card, result, build_report_samples(predictor.card, case, result))


def benchmark_reports(_: Sequence[str]) -> None:
    model_name = interfaces.ensure_registered(ModelSpec())
    print_table_header("Reports, beside matplotlib in Python", ["Cells", "Interface"], ["Page, MB"])
    with interfaces.start_cytoserve_service() as service:
        for cell_count in (10_000, 1_000_000):
            content = simulate_file(cell_count)
            calls = (
                partial(render_reference_report, model_name, content),
                partial(render_cytoserve_report, cytoserve.load(model_name), content),
            )
            reference, *measurements = compare_workloads(
                [*map(Workload, calls), service.make_workload(f"/v1/report?model={model_name}", content=content)]
            )
            for interface, measurement in zip(("Python", "HTTP"), measurements, strict=True):
                print_comparison(
                    [f"{cell_count:,}", interface],
                    reference,
                    measurement,
                    [f"{len(measurement.return_value) / 1e6:.1f}"],
                )
