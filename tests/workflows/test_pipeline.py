import numpy as np
import pytest

import cytoserve
from cytoserve.data.io.fcs.writer import write_fcs
from cytoserve.errors import InputError
from tests.support import cohorts


def test_training_rejects_percentages_that_were_read_as_fractions(tmp_path):
    rng = np.random.default_rng(0)
    rows = [["file", "subject", "label", "burden"]]
    for subject_index, percent in enumerate([0, 0.3, 0, 0.5, 0, 0.7] * 2):
        subject = f"s{subject_index}"
        events = cohorts.simulate_cells(rng, 5000, percent / 100)
        (tmp_path / f"{subject}.fcs").write_bytes(write_fcs(events, cohorts.make_channels()))
        rows.append([f"{subject}.fcs", subject, "disease" if percent else "healthy", percent])
    manifest_path = cohorts.write_table(tmp_path / "manifest.csv", rows)

    with pytest.raises(InputError, match='burden_unit="percent"') as raised:
        cytoserve.train(manifest_path, "csnn-mrd", folds=2, jobs=1)
    assert raised.value.code == "bad_manifest"
    settings = {"steps": 200, "hidden": [16]}
    result = cytoserve.train(manifest_path, "csnn-mrd", folds=2, jobs=1, burden_unit="percent", set=settings)
    (tube,) = result.model.card.tubes
    assert tube.limits.calibrations[-1].recovery.centre == pytest.approx(1, abs=0.1)
