"""Detection of a 0.01% burden in simulated CLL specimens of 2,000,000 cells: `python -m benchmarks.cll`."""

import tempfile
from pathlib import Path

import numpy as np

from benchmarks.measuring import print_header, print_row
from cytoserve.data.simulation import simulate_specimen, write_cohort
from cytoserve.engine.predictor import Predictor
from cytoserve.models.variants import VARIANTS
from cytoserve.training.cohort.loading import load_cohort
from cytoserve.training.cohort.options import CohortOptions, TrainingOptions
from cytoserve.workflows.pipeline import train_model

TEST_CELL_COUNT = 2_000_000
TRAINING_CELL_COUNT = 200_000
SPECIMENS_PER_LEVEL = 10


def main() -> None:
    variant = VARIANTS["csnn-mrd"]
    with tempfile.TemporaryDirectory() as directory:
        cohort = load_cohort(write_cohort(Path(directory), cell_count=TRAINING_CELL_COUNT), variant, CohortOptions())
        predictor = Predictor.from_model(
            train_model(cohort, variant, variant.family.settings(), TrainingOptions()).model
        )
    rng = np.random.default_rng(1000)
    print_header("True burden", "Measured burden", "95% interval", "Limit of quantification", "Status", "Flags")
    for true_burden in [0.0] * SPECIMENS_PER_LEVEL + [1e-4] * SPECIMENS_PER_LEVEL:
        result = predictor.predict(simulate_specimen(rng, TEST_CELL_COUNT, true_burden).to_fcs())
        burden = result.burden
        flag_codes = ", ".join(flag.code for flag in result.flags)
        interval = "{:.4%} to {:.4%}".format(*burden.interval)
        print_row(
            f"{true_burden:.2%}", f"{burden.fraction:.4%}", interval, f"{burden.lloq:.4%}", burden.status, flag_codes
        )


if __name__ == "__main__":
    main()
