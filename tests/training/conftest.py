import pytest

from cytoserve.models.variants import VARIANTS
from cytoserve.training.cohort.loading import load_cohort
from cytoserve.training.cohort.options import CohortOptions
from tests.support import cohorts


@pytest.fixture
def load_with_subjects(tmp_path):
    """A function that loads twelve files with alternating labels, given the subject of each file."""
    cohorts.write_binary_cohort(tmp_path, subject_count=12, cell_count=100)

    def load_subjects(subjects):
        rows = [[f"s{index}.fcs", subject, index % 2] for index, subject in enumerate(subjects)]
        manifest_path = cohorts.write_table(tmp_path / "subjects.csv", [["file", "subject", "label"], *rows])
        return load_cohort(manifest_path, VARIANTS["csnn-class"], CohortOptions())

    return load_subjects
