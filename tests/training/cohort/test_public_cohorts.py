"""Each public cohort loads unmodified, with the default options."""

import pytest

from cytoserve.preprocessing.panel_fitting import fit_panel
from cytoserve.preprocessing.preprocessor import PreparedSample, Preprocessor
from cytoserve.training.cohort.loading import load_cohort
from cytoserve.training.cohort.options import CohortOptions


@pytest.mark.parametrize(
    "relative_path",
    [
        "aml-marrow/manifest.csv",
        "ball-relapse/manifest.csv",
        "bcrxl-paired/manifest.csv",
        "covid-scrna/cohort.h5ad",
        "gvhd-visits/manifest.csv",
        "melanoma-pd1/manifest.csv",
        "melanoma-scrna/cohort.h5ad",
    ],
)
def test_preprocessing_preserves_every_event(real_data, relative_path):
    cohort = load_cohort(real_data / relative_path, None, CohortOptions())
    case_samples = [case_sample for labelled_case in cohort.cases for case_sample in labelled_case.case.samples]
    for tube in cohort.tubes:
        samples = [case_sample.sample for case_sample in case_samples if case_sample.tube == tube.name]
        preprocessor = Preprocessor(fit_panel(tube.panel, samples))
        for sample in samples:
            assert PreparedSample(sample, preprocessor).read_block(slice(None)).is_retained is None


@pytest.mark.parametrize(
    ("cohort_name", "channel_names"),
    [("ball-relapse", {"Time", "BC1", "tSNE1"}), ("bcrxl-paired", {"Time", "BC7", "Cell_length"})],
)
def test_channels_that_could_leak_label_are_excluded(real_data, cohort_name, channel_names):
    (tube,) = load_cohort(real_data / cohort_name / "manifest.csv", None, CohortOptions()).tubes
    assert channel_names <= tube.exclusions.keys()
    assert tube.has_marker("CD45")
