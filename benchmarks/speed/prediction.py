"""Prediction time and memory by variant, interface, sample size and file format."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import cytoserve
from benchmarks.speed import interfaces
from benchmarks.speed.interfaces import ensure_registered
from benchmarks.speed.limits import HardwareLimits
from benchmarks.speed.models import ModelSpec, check_agreement
from benchmarks.speed.reference.script import load_reference_model
from benchmarks.speed.simulation import ENCODERS, simulate_file
from benchmarks.speed.timing import Workload, compare_workloads, print_comparison, print_table_header

UTILISATION_HEADINGS = ["Of the product rate", "Of the bandwidth"]
CELL_COUNTS = [10**exponent for exponent in range(3, 8)]
MAX_JSON_CELLS = 10**6
"""The largest request to `mlflow models serve`, which holds several base64 copies of a file in memory."""


def benchmark_variants(variant_names: Sequence[str]) -> None:
    limits = HardwareLimits.measure()
    content = simulate_file(10**6)
    print_table_header(
        f"Every variant in Python, at 1,000,000 cells by 16. The limits: {limits}", ["Variant"], UTILISATION_HEADINGS
    )
    for variant in variant_names:
        model_name = ensure_registered(ModelSpec(variant))
        check_agreement(cytoserve.load(model_name), load_reference_model(model_name), [simulate_file(20_000)])
        reference, candidate = compare_workloads(interfaces.make_python_workloads(model_name, [content]))
        print_comparison(
            [f"`{variant}`"],
            reference,
            candidate,
            limits.format_utilisation(cytoserve.load(model_name, "torch-cpu"), 10**6, candidate.seconds),
        )


def benchmark_interfaces(variant_names: Sequence[str]) -> None:
    content = simulate_file(10**5)
    print_table_header("Every variant through the other interfaces, at 100,000 cells by 16", ["Variant", "Interface"])
    with (
        tempfile.TemporaryDirectory() as directory,
        interfaces.start_reference_service() as reference,
        interfaces.start_cytoserve_service() as candidate,
        interfaces.start_mlflow_server(None) as reference_mlflow,
    ):
        (path := Path(directory, "sample.fcs")).write_bytes(content)
        for variant in variant_names:
            model_name = ensure_registered(ModelSpec(variant))
            label = f"`{variant}`"
            print_comparison(
                [label, "Command line"],
                *compare_workloads(interfaces.make_cli_workloads(model_name, [path]), warm_up=False),
            )
            print_comparison(
                [label, "pyfunc"], *compare_workloads(interfaces.make_pyfunc_workloads(model_name, content))
            )
            with interfaces.start_mlflow_server(model_name) as cytoserve_mlflow:
                workloads = interfaces.make_invocation_workloads(
                    reference_mlflow, cytoserve_mlflow, model_name, content
                )
                print_comparison([label, "MLflow's server"], *compare_workloads(workloads))
            print_comparison(
                [label, "HTTP"],
                *compare_workloads(interfaces.make_http_workloads(reference, candidate, model_name, content)),
            )


def benchmark_sizes(_: Sequence[str]) -> None:
    model_name = ensure_registered(ModelSpec())
    print_table_header("`csnn-reg` by size and interface, at 16 markers", ["Cells", "Interface", "Cell scores"])
    with (
        tempfile.TemporaryDirectory() as directory,
        interfaces.start_reference_service() as reference,
        interfaces.start_reference_service(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1") as single_thread_reference,
        interfaces.start_cytoserve_service() as candidate,
        interfaces.start_mlflow_server(None) as reference_mlflow,
        interfaces.start_mlflow_server(model_name) as cytoserve_mlflow,
    ):
        for cell_count in CELL_COUNTS:
            (path := Path(directory, "sample.fcs")).write_bytes(content := simulate_file(cell_count))
            rows = {("Python", True): interfaces.make_python_workloads(model_name, [content], True)}
            for include_scores in (False, True) if cell_count in (10**4, 10**6) else (False,):
                rows["HTTP", include_scores] = interfaces.make_http_workloads(
                    reference, candidate, model_name, content, include_scores
                )
                rows["pyfunc", include_scores] = interfaces.make_pyfunc_workloads(model_name, content, include_scores)
                if cell_count <= MAX_JSON_CELLS:
                    workloads = interfaces.make_invocation_workloads(
                        reference_mlflow, cytoserve_mlflow, model_name, content, include_scores
                    )
                    rows["MLflow's server", include_scores] = workloads
            if cell_count <= 10**4:
                rows["HTTP, stock on one thread", False] = interfaces.make_http_workloads(
                    single_thread_reference, candidate, model_name, content
                )
            rows["Command line", False] = interfaces.make_cli_workloads(model_name, [path])
            for (interface, include_scores), workloads in rows.items():
                warm_up = interface != "Command line" and cell_count < CELL_COUNTS[-1]
                print_comparison(
                    [f"{cell_count:,}", interface, "yes" if include_scores else "no"],
                    *compare_workloads(workloads, warm_up),
                )


def benchmark_shapes(_: Sequence[str]) -> None:
    print_table_header("`csnn-reg` by format and shape, in Python, at 1,000,000 cells in all", ["Input"])

    def benchmark_input(label: str, model: ModelSpec, format_name: str = "FCS") -> None:
        model_name = ensure_registered(model)
        is_table = not format_name.startswith("FCS")
        small_file, large_file = (
            simulate_file(cell_count // model.tube_count, model.marker_count, format_name)
            for cell_count in (20_000, 10**6)
        )
        check_agreement(
            cytoserve.load(model_name), load_reference_model(model_name), [small_file] * model.tube_count, is_table
        )
        print_comparison(
            [label],
            *compare_workloads(
                interfaces.make_python_workloads(model_name, [large_file] * model.tube_count, compensated=is_table)
            ),
        )

    for format_name in ENCODERS:
        benchmark_input(format_name, ModelSpec(), format_name)
    benchmark_input("8 markers", ModelSpec(marker_count=8))
    benchmark_input("50 markers", ModelSpec(marker_count=50))
    benchmark_input("Logicle", ModelSpec(transform="logicle"))
    benchmark_input("Eight tubes", ModelSpec(tube_count=8))

    model_name = ensure_registered(ModelSpec())
    contents = [simulate_file(1000, seed=seed) for seed in range(1000)]
    reference = load_reference_model(model_name)
    candidate = cytoserve.load(model_name)
    workloads = [
        Workload(lambda: [reference.predict([content]) for content in contents]),
        Workload(lambda: [candidate.predict(content).to_dict() for content in contents]),
    ]
    print_comparison(["A thousand files"], *compare_workloads(workloads, warm_up=False))
    with tempfile.TemporaryDirectory() as directory:
        paths = [Path(directory, f"{number}.fcs") for number in range(len(contents))]
        for path, content in zip(paths, contents, strict=True):
            path.write_bytes(content)
        print_comparison(
            ["The same on the command line"],
            *compare_workloads(interfaces.make_cli_workloads(model_name, paths), warm_up=False),
        )
