import shutil

import numpy as np
import pytest

from cytoserve.data.io.fcs.writer import write_fcs
from tests.support import cohorts


@pytest.fixture
def invalid_manifest_path(tmp_path):
    """A manifest with a missing, a truncated, a duplicate and an unlisted file, another panel and two invalid cells."""
    manifest_path = cohorts.write_binary_cohort(tmp_path, subject_count=8, cell_count=100)
    (tmp_path / "s1.fcs").unlink()
    (tmp_path / "s2.fcs").write_bytes(b"FCS3.1 cut")
    shutil.copy(tmp_path / "s0.fcs", tmp_path / "s4.fcs")
    shutil.copy(tmp_path / "s0.fcs", tmp_path / "unlisted.fcs")
    other_channels = cohorts.make_channels([*cohorts.MARKERS[:-1], "CD7"])
    (tmp_path / "s5.fcs").write_bytes(write_fcs(np.ones((9, 6)), other_channels))
    text = manifest_path.read_text().replace("s6,healthy,0.0", "s6,healthy,low").replace("s7,disease", "s7,")
    manifest_path.write_text(text)
    return manifest_path


@pytest.fixture(scope="session")
def binary_manifest_path(tmp_path_factory):
    return cohorts.write_binary_cohort(tmp_path_factory.mktemp("binary"), subject_count=24, cell_count=300)
