"""Training time of cytoGPNet, and its accuracy on simulated visits: `python -m benchmarks.cytogpnet [PART...]`.

`folds` times `cytoserve train` on melanoma-pd1. `visits` runs the study in models/cytogpnet/README.md.
"""

import argparse
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score

from benchmarks.measuring import get_data_directory, print_header, print_machine, print_row
from cytoserve.data.case import Case
from cytoserve.models.variants import VARIANTS
from cytoserve.training.cohort.loading import Cohort, load_cohort
from cytoserve.training.cohort.options import CohortOptions, TrainingOptions
from cytoserve.training.fit import FittedModel, fit_models
from tests.support.environment import use_temporary_registry
from tests.support.longitudinal import VISITS, write_longitudinal_cohort

VARIANT = VARIANTS["cytogpnet"]


def time_cross_validation(_: Path) -> None:
    source = get_data_directory() / "melanoma-pd1"
    command = ["train", source / "manifest.csv", "--markers", source / "markers.txt", "--model", VARIANT.name]
    start_time = time.perf_counter()
    subprocess.run([sys.executable, "-m", "cytoserve", *command, "--name", "melanoma"], check=True, capture_output=True)
    print(f"5 folds, final fit, mask and registration on melanoma-pd1: {time.perf_counter() - start_time:.0f} s")


def fit_model(cohort: Cohort, case_count: int, settings: object, variant_name: str = VARIANT.name) -> FittedModel:
    (model,) = fit_models(cohort, [np.arange(case_count)], VARIANTS[variant_name], settings, TrainingOptions(jobs=1))
    return model


def evaluate_auc(model: FittedModel, cohort: Cohort, visit: str | None = None) -> str:
    """Return the formatted AUC of `model` on `cohort`, using only `visit` if it is not None."""
    scorer = model.create_scorer()
    log_odds = []
    for labelled_case in cohort.cases:
        case = Case([sample for sample in labelled_case.case.samples if visit in (None, sample.visit)])
        log_odds.append(np.diff(scorer.score_case(case).logits[0])[0])
    return f"{roc_auc_score(cohort.labels, log_odds):.2f}"


def evaluate_visits(directory: Path) -> None:
    print_header("Cohort", "`cytogpnet`", "`cytogpnet-ae`", "`means-lr`")
    conditions = {
        "Whole": {},
        "Half the cells": {"retained_fraction": 0.5},
        "Visits missing": {"missing_fraction": 0.1},
    }
    for name, data_loss in conditions.items():
        cohort = load_cohort(
            write_longitudinal_cohort(directory / name, 260, seed=2, **data_loss), VARIANT, CohortOptions()
        )
        test_cohort = replace(cohort, cases=cohort.cases[60:])
        variant_names = ("cytogpnet", "cytogpnet-ae", "means-lr")
        models = [
            fit_model(cohort, 60, VARIANTS[variant_name].family.settings(), variant_name)
            for variant_name in variant_names
        ]
        print_row(name, *(evaluate_auc(model, test_cohort) for model in models))
        for visit in () if data_loss else VISITS:
            print_row(f"Given {visit} alone", *(evaluate_auc(model, test_cohort, visit) for model in models))


def main() -> None:
    studies = {"folds": time_cross_validation, "visits": evaluate_visits}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=", ".join(studies))
    selected_studies = parser.parse_args().parts or list(studies)
    if not set(selected_studies) <= studies.keys():
        parser.error(f"choose from {', '.join(studies)}")
    print_machine()
    with use_temporary_registry() as directory:
        for study in selected_studies:
            studies[study](directory)
            print()


if __name__ == "__main__":
    main()
