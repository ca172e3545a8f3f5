import numpy as np
import pytest
import scipy.sparse

from cytoserve.data.io.reading import read_sample
from cytoserve.errors import InputError
from cytoserve.preprocessing.panel_fitting import fit_panel
from cytoserve.preprocessing.preprocessor import PreparedSample, Preprocessor
from cytoserve.training.cohort.options import CohortOptions
from cytoserve.training.cohort.panel_planning import plan_tube
from tests.support.h5ad_files import make_anndata, simulate_counts

*TRAINING_COUNTS, COUNTS = np.split(simulate_counts(sample_count=6).X.toarray(), 6)


def normalise_values(counts, total=10_000, base=np.e):
    linear = counts / counts.sum(axis=1, keepdims=True) * total
    return linear if base is None else np.log1p(linear) / np.log(base)


def scale_genes(values):
    return ((values - values.mean(axis=0)) / values.std(axis=0)).clip(max=3)


def make_sample(values, **fields):
    return read_sample(make_anndata(scipy.sparse.csr_matrix(values.astype(np.float32)), **fields))


def fit_preprocessor(matrices):
    samples = list(map(make_sample, matrices))
    plan = plan_tube(None, samples, None, CohortOptions(), has_other_tubes=False)
    return Preprocessor(fit_panel(plan.panel, samples))


def read_cells(preprocessor, values, **fields):
    return PreparedSample(make_sample(values, **fields), preprocessor).read_block(slice(None)).cells


def get_error(preprocessor, values):
    with pytest.raises(InputError) as raised:
        read_cells(preprocessor, values)
    return raised.value


@pytest.mark.parametrize(("total", "base"), [(2200, np.e), (10_000, 2), (1e6, 10), (1e6, None)])
def test_other_total_or_base_is_converted(total, base):
    preprocessor = fit_preprocessor(map(normalise_values, TRAINING_COUNTS))
    expected = read_cells(preprocessor, normalise_values(COUNTS))
    np.testing.assert_allclose(read_cells(preprocessor, normalise_values(COUNTS, total, base)), expected, atol=1e-3)


def test_training_files_with_different_totals_are_converted_to_one():
    totals = [2000, 5000, 10_000, 20_000, 50_000]
    mixed_panel = fit_preprocessor(map(normalise_values, TRAINING_COUNTS, totals, strict=True)).panel
    uniform_panel = fit_preprocessor(map(normalise_values, TRAINING_COUNTS)).panel
    np.testing.assert_allclose(mixed_panel.means, uniform_panel.means, rtol=1e-4)


@pytest.mark.parametrize(("total", "base"), [(2200, np.e), (10_000, 2)])
def test_other_total_or_base_is_rejected_if_genes_were_removed_afterwards(total, base):
    preprocessor = fit_preprocessor(normalise_values(counts)[:, 3:40] for counts in TRAINING_COUNTS)
    assert read_cells(preprocessor, normalise_values(COUNTS)[:, 3:40]).shape == (37, len(COUNTS))
    assert get_error(preprocessor, normalise_values(COUNTS, total, base)[:, 3:40]).code == "wrong_scale"


@pytest.mark.parametrize("convert_counts", [np.asarray, normalise_values])
def test_gene_scaled_values_are_rejected_unless_raw_has_earlier_values(convert_counts):
    preprocessor = fit_preprocessor(map(convert_counts, TRAINING_COUNTS))
    scaled_values = scale_genes(normalise_values(COUNTS))
    error = get_error(preprocessor, scaled_values)
    assert (error.code, "gene-scaled" in error.message) == ("wrong_scale", True)
    assert get_error(preprocessor, scaled_values + 0.5).code == "wrong_scale"
    cells = read_cells(preprocessor, scaled_values, raw=make_anndata(convert_counts(COUNTS).astype(np.float32)))
    np.testing.assert_array_equal(cells, read_cells(preprocessor, convert_counts(COUNTS)))


def test_training_rejects_files_that_were_scaled_separately():
    with pytest.raises(InputError, match="gene-scaled"):
        fit_preprocessor(scale_genes(normalise_values(counts)) for counts in TRAINING_COUNTS)


def test_unfiltered_droplets_are_rejected():
    droplets = np.random.default_rng(0).poisson(0.03, (1000, COUNTS.shape[1]))
    assert get_error(fit_preprocessor(TRAINING_COUNTS), np.vstack([COUNTS, droplets])).code == "unfiltered_droplets"
