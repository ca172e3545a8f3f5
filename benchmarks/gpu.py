"""Prediction and training time on a GPU and on the CPU: `python -m benchmarks.gpu [prediction] [training]`.

It requires neither MLflow nor BentoML. The reference implementation preprocesses on the CPU and runs on the GPU.
"""

import os
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from joblib import Parallel, delayed

from benchmarks.measuring import print_header, print_machine, print_row
from benchmarks.speed.models import ModelSpec, check_agreement
from benchmarks.speed.reference.model import ReferenceModel
from benchmarks.speed.simulation import simulate_file, write_cohort
from benchmarks.speed.timing import Workload, compare_workloads
from cytoserve.engine.predictor import Predictor
from cytoserve.models.variants import VARIANTS
from cytoserve.training.cohort.loading import load_cohort
from cytoserve.training.cohort.options import CohortOptions, TrainingOptions
from cytoserve.training.fit import fit_family
from cytoserve.training.training_data import create_training_set

TRAINING_RUNS = [
    ("csnn-reg", {}),
    ("csnn-mrd", {}),
    ("cytogpnet", {}),
    ("mil-ha", {}),
    ("cytogpnet", {"batch_cells": 0}),
    ("mil-ha", {"batch_cells": 0}),
]


def benchmark_prediction() -> None:
    models = dict(
        zip(VARIANTS, Parallel(-1)(delayed(ModelSpec(variant_name).train)() for variant_name in VARIANTS), strict=True)
    )
    rows = [(variant_name, 10**6) for variant_name in VARIANTS] + [("csnn-reg", 10**exponent) for exponent in (4, 5, 7)]
    files = {cell_count: simulate_file(cell_count) for cell_count in {cell_count for _, cell_count in rows}}
    print_header("Variant", "Cells", "Stock, ms", "CPU, ms", "GPU, ms", "Stock / GPU")
    for variant_name, cell_count in rows:
        model = models[variant_name].model
        content = files[cell_count]
        reference = ReferenceModel(model, "cuda")
        cpu_predictor = Predictor.from_model(model, "cpu")
        gpu_predictor = Predictor.from_model(model, "cuda")
        check_agreement(gpu_predictor, reference, [files[10**5]])
        calls = [
            partial(reference.predict, [content]),
            partial(cpu_predictor.predict, content),
            partial(gpu_predictor.predict, content),
        ]
        milliseconds = [measurement.seconds * 1e3 for measurement in compare_workloads(list(map(Workload, calls)))]
        print_row(
            f"`{variant_name}`",
            f"{cell_count:,}",
            *(f"{duration:,.1f}" for duration in milliseconds),
            f"{milliseconds[0] / milliseconds[2]:.0f}",
        )


def benchmark_training() -> None:
    print_header("One fit on 11 samples of 20,000 cells", "One CPU core, s", "GPU, s")
    with tempfile.TemporaryDirectory() as directory:
        manifest_path = write_cohort(Path(directory), cell_count=20_000)
        for variant_name, overrides in TRAINING_RUNS:
            variant = VARIANTS[variant_name]
            seconds = []
            cohort = load_cohort(manifest_path, variant, CohortOptions())
            training_set, _ = create_training_set(cohort, np.arange(11), cohort.tubes[0], [], TrainingOptions())
            for device in ("cpu", "cuda"):
                os.environ["CYTOSERVE_DEVICE"] = device
                fit_family(variant, variant.family.settings(steps=2), training_set, 0)  # Warm-up.
                start_time = time.perf_counter()
                fit_family(variant, variant.family.settings(**overrides), training_set, 0)
                seconds.append(f"{time.perf_counter() - start_time:.1f}")
            print_row(f"`{variant_name}`, every cell in each step" if overrides else f"`{variant_name}`", *seconds)


if __name__ == "__main__":
    print(torch.cuda.get_device_name(), f"torch {torch.__version__}", sep=", ")
    print_machine()
    for study in sys.argv[1:] or ["prediction", "training"]:
        {"prediction": benchmark_prediction, "training": benchmark_training}[study]()
        print()
