import numpy as np
import pytest

from cytoserve.errors import InputError
from cytoserve.models.variants import VARIANTS
from cytoserve.training.cohort.cell_labels import attach_cell_labels
from cytoserve.training.cohort.loading import load_cohort
from cytoserve.training.cohort.options import CohortOptions, TrainingOptions
from cytoserve.training.fit import fit_models
from cytoserve.training.training_data import create_training_set
from tests.support import cohorts
from tests.support.models import create_predictor

CSNN_MRD = VARIANTS["csnn-mrd"]
CD34_INDEX = cohorts.MARKERS.index("CD34")


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    """A cohort with case labels only: no burdens and no cell labels."""
    manifest_path = cohorts.write_binary_cohort(tmp_path_factory.mktemp("case-labels"), subject_count=8)
    return load_cohort(manifest_path, CSNN_MRD, CohortOptions(columns={"burden": "none"}))


@pytest.fixture(scope="module")
def case_label_predictor(cohort):
    return fit_predictor(cohort)


def fit_predictor(cohort):
    settings = CSNN_MRD.family.settings(steps=200, hidden=(16,))
    (model,) = fit_models(cohort, [np.arange(8)], CSNN_MRD, settings, TrainingOptions(jobs=1))
    return create_predictor(model, cohort)


def write_label_file(path, header, line_texts, labels):
    """Write `header`, and then `line_texts[0]` for each true label and `line_texts[1]` for each false one."""
    lines = [line_texts[0] if label else line_texts[1] for label in labels]
    path.write_text(header + "".join(f"{line}\n" for line in lines), encoding="utf-8")


def assert_labels_rejected(cohort, directory, pattern):
    with pytest.raises(InputError, match=pattern) as raised:
        attach_cell_labels(cohort, directory)
    assert raised.value.code == "bad_cell_labels"


def test_case_labels_only_rank_pathological_cells_and_produce_no_limits(case_label_predictor):
    cells = cohorts.simulate_cells(np.random.default_rng(1), 2000, 0.05)
    result = case_label_predictor.predict(cohorts.make_sample(cells))
    assert np.median(result.cell_scores[:100]) > result.cell_scores[100:].max()
    assert (result.burden.status, result.burden.lod) == ("uncalibrated", None)


def test_cell_labels_stay_aligned_with_cells_and_define_pathological_population(cohort, case_label_predictor, tmp_path):
    """The manual gate contains only the pathological cells with CD34 above 4,500."""
    for case_index in np.flatnonzero(cohort.labels):
        is_gated = cohort.cases[case_index].case.samples[0].sample.read_channel(CD34_INDEX) > 4500
        if case_index == 1:
            np.savetxt(tmp_path / "s1.csv", is_gated, "%d", header="blast", comments="")
        else:
            np.save(tmp_path / f"s{case_index}.npy", is_gated)
    gated_cohort = attach_cell_labels(cohort, tmp_path)
    options = TrainingOptions(max_cells=300)
    training_set, _ = create_training_set(gated_cohort, np.arange(8), gated_cohort.tubes[0], [], options)
    cd34_values = training_set.cells[:, CD34_INDEX]
    assert cd34_values[training_set.cell_labels == 1].min() > cd34_values[training_set.cell_labels == 0].max()
    assert gated_cohort.fingerprint != cohort.fingerprint

    cells = cohorts.simulate_cells(np.random.default_rng(1), 2000, 0.1)
    cells[:200, CD34_INDEX] = 2000
    sample = cohorts.make_sample(cells)
    gated_score = fit_predictor(gated_cohort).predict(sample).cell_scores[:200].mean()
    assert gated_score < case_label_predictor.predict(sample).cell_scores[:200].mean() / 5


def test_invalid_label_count_is_rejected_with_file_name_and_counts(cohort, tmp_path):
    np.save(tmp_path / "s3.npy", np.zeros(5))
    event_count = len(cohort.cases[3].case.samples[0].sample)
    assert_labels_rejected(cohort, tmp_path, rf"s3\.npy: .*\b{event_count}\b.*\b5\b")


@pytest.mark.parametrize(
    ("header", "line_texts"),
    [
        ("", ("1", "0")),
        ("0\n", ("1.0", "0.0")),
        ("\ufeffblast\r\n\r\n", ("TRUE\r", "FALSE\r")),
        ('"","x"\n', ('"1",TRUE', '"2",FALSE')),
    ],
)
def test_exported_label_file_is_read_and_second_file_is_rejected(cohort, tmp_path, header, line_texts):
    sample = cohort.cases[1].case.samples[0].sample
    expected = np.arange(len(sample)) < 3
    write_label_file(tmp_path / "S1.CSV", header, line_texts, expected)
    np.testing.assert_array_equal(attach_cell_labels(cohort, tmp_path).cell_labels[sample.name], expected)
    np.save(tmp_path / "s1.npy", ~expected)
    assert_labels_rejected(cohort, tmp_path, r"s1\.npy: .*several files")


@pytest.mark.parametrize(
    ("header", "line_texts", "pattern"),
    [
        ("blast\n", ("1", "NA"), "event 4 .*'NA'"),
        ("blast\n", ("2", "0"), "event 1 .*'2'"),
        ("blast\n", ("1", ""), r"events.*\b3\b"),
        ("event,blast\n", ("1,1", "2,0"), "2 columns"),
    ],
)
def test_invalid_label_file_is_rejected_with_offending_value(cohort, tmp_path, header, line_texts, pattern):
    labels = np.arange(len(cohort.cases[1].case.samples[0].sample)) < 3
    write_label_file(tmp_path / "S1.CSV", header, line_texts, labels)
    assert_labels_rejected(cohort, tmp_path, pattern)
