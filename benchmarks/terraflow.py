"""Time, memory and false finding rate of TerraFlow: `python -m benchmarks.terraflow [STUDY...]`.

The default study is `enumeration`. Each of the others takes one or more minutes.
"""

import argparse
from collections.abc import Callable

import numpy as np
from scipy.special import expit
from scipy.stats import binomtest
from threadpoolctl import threadpool_limits

from benchmarks.measuring import (
    get_data_directory,
    measure_median_seconds,
    print_header,
    print_machine,
    print_row,
    time_training,
)
from cytoserve.data.arrays import Floats
from cytoserve.models.terraflow.lattice import Lattice, count_phenotypes
from cytoserve.models.variants import find_variant
from cytoserve.training.cohort.options import TrainingOptions
from tests.support.environment import use_temporary_registry
from tests.support.phenotypes import compute_naive_sums, count_false_findings, write_phenotype_cohort


def benchmark_enumeration(marker_count: int = 17, cell_count: int = 20_000) -> None:
    positivity = expit(-9 + 14 * np.random.default_rng(0).random((marker_count, cell_count), np.float32))

    def compute_lattice_sums() -> Floats:
        lattice = Lattice(marker_count, 5)
        sums = lattice.sum_products(positivity)[:, None].astype(np.float32)
        return lattice.compute_signed_sums(sums, np.arange(len(sums)))

    with threadpool_limits(1):
        naive_seconds, lattice_seconds = measure_median_seconds(
            [lambda: list(compute_naive_sums(positivity, 5)), compute_lattice_sums], round_count=1
        )
    print(f"{count_phenotypes(marker_count, 5):,} phenotypes, {marker_count} markers, {cell_count:,} cells, 1 core\n")
    print_header("Naive", "TerraFlow", "Ratio")
    print_row(f"{naive_seconds:.1f} s", f"{lattice_seconds:.3f} s", f"{naive_seconds / lattice_seconds:.0f}")


def benchmark_ten_folds(max_cells: int = TrainingOptions.max_cells) -> None:
    with use_temporary_registry() as directory:
        manifest_path = write_phenotype_cohort(directory, 50, 100_000, 17)
        title = f"50 x 100,000 x 17, ten folds, fits read {max_cells:,} cells a sample"
        time_training("terraflow", title, manifest_path, "--folds", 10, "--max-cells", max_cells)


def benchmark_all_cells() -> None:
    benchmark_ten_folds(100_000)


def benchmark_ball_relapse() -> None:
    cohort_directory = get_data_directory() / "ball-relapse"
    with use_temporary_registry():
        time_training(
            "terraflow",
            "ball-relapse, defaults",
            cohort_directory / "manifest.csv",
            "--markers",
            cohort_directory / "markers.txt",
        )


def benchmark_forty_markers() -> None:
    with use_temporary_registry() as directory:
        time_training("terraflow", "54 x 900 x 40, defaults", write_phenotype_cohort(directory, 54, 900, 40))


def measure_false_finding_rate(run_count: int = 300) -> None:
    print_header("Variant", "Shuffles", "A phenotype passes FDR", "A finding is reported", "95% interval")
    with use_temporary_registry() as directory:
        manifest_path = write_phenotype_cohort(directory, 40, 1000, 8)
        for name in ("terraflow", "terraflow-boolean"):
            fdr_pass_count, finding_count = count_false_findings(manifest_path, find_variant(name), run_count)
            low, high = binomtest(finding_count, run_count).proportion_ci()
            print_row(
                f"`{name}`",
                run_count,
                f"{fdr_pass_count / run_count:.1%}",
                f"{finding_count / run_count:.1%}",
                f"{low:.1%} to {high:.1%}",
            )


STUDIES: dict[str, Callable[[], None]] = {
    "enumeration": benchmark_enumeration,
    "ten-folds": benchmark_ten_folds,
    "every-cell": benchmark_all_cells,
    "ball-relapse": benchmark_ball_relapse,
    "forty-markers": benchmark_forty_markers,
    "shuffled": measure_false_finding_rate,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="*", metavar="STUDY", help=", ".join(STUDIES))
    names = parser.parse_args().studies or ["enumeration"]
    if unknown_names := set(names) - set(STUDIES):
        parser.error(f"Unknown study {', '.join(unknown_names)}. Choose from {', '.join(STUDIES)}.")
    print_machine()
    for name in names:
        STUDIES[name]()
        print()


if __name__ == "__main__":
    main()
