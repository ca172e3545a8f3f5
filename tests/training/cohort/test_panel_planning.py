from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from cytoserve.data.io.reading import read_sample
from cytoserve.data.io.spillover_matrix import read_spillover_matrix
from cytoserve.data.simulation import write_cohort
from cytoserve.errors import InputError
from cytoserve.models.variants import VARIANTS
from cytoserve.preprocessing.compensation import Compensator
from cytoserve.preprocessing.panel_fitting import fit_panel
from cytoserve.preprocessing.preprocessor import PreparedSample, Preprocessor
from cytoserve.training.cohort.loading import load_cohort
from cytoserve.training.cohort.options import CohortOptions
from tests.support import cohorts
from tests.support.h5ad_files import GENES, make_anndata, save_h5ad, simulate_counts


def fit_first_tube(cohort_path, variant_name="csnn-class", **options):
    """Return the tube's plan, its fitted panel, and the first sample's transformed cells before standardisation."""
    cohort = load_cohort(cohort_path, VARIANTS[variant_name], CohortOptions(**options))
    samples = [labelled_case.case.samples[0].sample for labelled_case in cohort.cases]
    panel = fit_panel(cohort.tubes[0].panel, samples)
    cells = PreparedSample(samples[0], Preprocessor(panel)).read_block(slice(None)).cells.T
    return cohort.tubes[0], panel, cells[:, : len(panel.names)] * panel.deviations + panel.means


def write_h5ad_samples(directory, modify_sample):
    """Write `modify_sample(subject_index, sample)` for each of eight subjects, and return the manifest's path."""
    counts = simulate_counts()
    rows = [["file", "subject", "label"]]
    for subject_index in range(8):
        subject = f"D{subject_index}"
        sample = modify_sample(subject_index, counts[counts.obs.donor == subject].copy())
        rows.append([save_h5ad(sample, directory / f"s{subject_index}.h5ad").name, subject, subject_index % 2])
    return cohorts.write_table(directory / "manifest.csv", rows)


def test_counts_are_normalised_once_and_embeddings_are_unchanged(tmp_path):
    cohort = simulate_counts()
    counts = cohort.X.toarray()
    cohort.layers["logged"] = np.log1p(1e4 * counts / counts.sum(axis=1, keepdims=True))
    cohort.obsm["X_pca"] = 1000 * counts[:, :5]
    path = save_h5ad(cohort, tmp_path / "cohort.h5ad")
    first_sample = cohort[cohort.obs.sample_id == cohort.obs.sample_id.iloc[0]].copy()
    expected = first_sample.layers["logged"]
    np.testing.assert_allclose(fit_first_tube(path)[2], expected, atol=1e-4)
    np.testing.assert_allclose(fit_first_tube(path, matrix="logged", genes=60)[2], expected, atol=1e-4)
    np.testing.assert_allclose(fit_first_tube(path, matrix="X_pca")[2], first_sample.obsm["X_pca"], atol=0.1)


def test_missing_and_duplicate_genes_are_excluded(tmp_path):
    def rename_last_genes(subject_index, sample):
        last_genes = {0: ["other", "G59"], 3: ["G58", "G5"]}.get(subject_index, GENES[-2:])
        return make_anndata(sample.X, [*GENES[:-2], *last_genes])

    tube, panel, _ = fit_first_tube(write_h5ad_samples(tmp_path, rename_last_genes))
    assert tube.exclusions == {"G5": "named twice", "G58": "not in every file", "G59": "not in every file"}
    assert set(panel.names) == set(GENES) - set(tube.exclusions)


@pytest.mark.parametrize(
    ("modify_sample", "pattern"),
    [
        (lambda sample: make_anndata(sample.X, [f"ENSG{gene}" for gene in GENES]), r"s0.h5ad: .* 0 of the 60 genes"),
        (lambda sample: make_anndata(sample.X.log1p()), r"s0.h5ad: .* has normalised values"),
        (lambda sample: simulate_counts(), r"s0.h5ad: .* sample_id has 8 values"),
    ],
)
def test_panel_mismatch_error_names_file(tmp_path, modify_sample, pattern):
    manifest_path = write_h5ad_samples(tmp_path, lambda index, sample: sample if index else modify_sample(sample))
    with pytest.raises(InputError, match=pattern) as raised:
        fit_first_tube(manifest_path)
    assert raised.value.code == "panel_mismatch"


def test_wide_cytometry_table_is_not_genes_and_cell_type_is_not_marker(tmp_path):
    rng = np.random.default_rng(0)
    rows = [["file", "subject", "label"]]
    for subject_index in range(4):
        table = pd.DataFrame(rng.poisson(900, (50, 160))).add_prefix("V").assign(Time=1, som=np.arange(50) % 3)
        table.to_parquet(tmp_path / f"s{subject_index}.parquet")
        rows.append([f"s{subject_index}.parquet", f"s{subject_index}", subject_index % 2])
    tube, panel, _ = fit_first_tube(cohorts.write_table(tmp_path / "manifest.csv", rows), "mil-ha", cell_type="SOM")
    assert (panel.expression.counts, panel.cell_type_column, panel.cell_types) == (None, "som", ["0", "1", "2"])
    assert tube.exclusions == {"Time": "time", "som": "cell type"}


def test_compensation_matrix_is_read_from_fcs_file(tmp_path):
    path = write_cohort(tmp_path, subject_count=4, cell_count=200).with_name("S001.fcs")
    assert read_spillover_matrix(path) == read_sample(path).spillover


def test_applied_matrix_is_not_applied_again(tmp_path):
    manifest_path = write_cohort(tmp_path, subject_count=4, cell_count=200, seed=0)
    plan = load_cohort(manifest_path, None, CohortOptions(compensated=True)).tubes[0].panel
    sample = read_sample(tmp_path / "S001.fcs")
    assert not Compensator(replace(sample, compensated=True), plan.markers, plan.compensation).applies_matrix
    with pytest.raises(InputError, match="already applied") as raised:
        Compensator(sample, plan.markers, plan.compensation)
    assert raised.value.code == "bad_spillover"
