import numpy as np
import pandas as pd
import pytest

from cytoserve.data.io.reading import read_sample
from cytoserve.errors import InputError
from cytoserve.preprocessing.expression import Expression
from cytoserve.preprocessing.expression_scale import Normalisation

EXPRESSION = Expression(counts=False, signed=False, normalisation=Normalisation(10_000, np.e))


def make_log_frame(total):
    counts = np.random.default_rng(0).poisson(2, (40, 30))
    return pd.DataFrame(np.log1p(total * counts / counts.sum(axis=1, keepdims=True))).add_prefix("G")


@pytest.mark.parametrize("ddof", [0, 1])
def test_unit_variance_without_centring_is_rejected(ddof):
    frame = make_log_frame(10_000)
    with pytest.raises(InputError, match="gene-scaled"):
        EXPRESSION.select_matrix(read_sample(frame / frame.std(ddof=ddof)))


@pytest.mark.parametrize(("column", "start"), [("n_counts", 500), ("nCount_RNA", 500), ("UMAP_1", -20)])
def test_table_with_metadata_column_is_converted_to_training_total(column, start):
    sample = read_sample(make_log_frame(6000).assign(**{column: start + np.arange(40) ** 2}))
    converted_sample = EXPRESSION.normalise_counts(EXPRESSION.select_matrix(sample))
    np.testing.assert_allclose(converted_sample.read_channel(0), make_log_frame(10_000)["G0"], rtol=1e-4)
