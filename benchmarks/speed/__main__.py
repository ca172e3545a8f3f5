"""Markdown tables of speed, compared with a reference implementation: `python -m benchmarks.speed [PART...]`."""

import argparse
import os
from pathlib import Path

from benchmarks.measuring import print_machine
from benchmarks.speed import prediction, reports, startup, training
from cytoserve.models.variants import VARIANTS
from tests.support.environment import use_temporary_registry

STUDIES = {
    "variants": prediction.benchmark_variants,
    "sizes": prediction.benchmark_sizes,
    "shapes": prediction.benchmark_shapes,
    "interfaces": prediction.benchmark_interfaces,
    "start-up": startup.benchmark_startup,
    "reports": reports.benchmark_reports,
    "training": training.benchmark_training,
    "scaling": training.benchmark_scaling,
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("parts", nargs="*", help=", ".join(STUDIES))
parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS), metavar="VARIANT")
parser.add_argument("--keep", type=Path, help="a directory that caches the trained models between runs")
arguments = parser.parse_args()
if not set(arguments.parts) <= STUDIES.keys():
    parser.error(f"choose from {', '.join(STUDIES)}")

print_machine()
with use_temporary_registry():
    if arguments.keep:
        os.environ["CYTOSERVE_HOME"] = str(arguments.keep.resolve())
    for study in arguments.parts or STUDIES:
        STUDIES[study](arguments.variants)
