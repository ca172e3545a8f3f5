import contextlib
import gzip

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from cytoserve.data.cell_types import choose_cell_type_column, read_cell_types
from cytoserve.data.channels import Marker, match_markers
from cytoserve.data.io.reading import read_sample
from cytoserve.data.manifest.reading import ManifestOptions, read_manifest
from cytoserve.data.sample import UnusableSpillover
from cytoserve.errors import InputError, LimitError
from tests.support.fcs_files import read_values
from tests.support.h5ad_files import GENES, make_anndata, save_h5ad

VALUES = np.array([[0, 2, 1], [3, 0, 0]], np.float32)
LAYOUTS = {"dense": np.asarray, "csr": scipy.sparse.csr_matrix, "csc": scipy.sparse.csc_matrix}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("h5ad")


@pytest.fixture(scope="module")
def content(directory):
    return save_h5ad(
        make_anndata(scipy.sparse.csr_matrix(VALUES)), directory / "small.h5ad", compression="gzip"
    ).read_bytes()


@settings(max_examples=20)
@given(
    arrays(np.float32, st.tuples(st.integers(1, 9), st.integers(1, 9)), elements=st.floats(-1e6, 1e6, width=32)),
    st.sampled_from(list(LAYOUTS)),
)
def test_write_and_read_round_trip(directory, values, layout):
    sample = read_sample(save_h5ad(make_anndata(LAYOUTS[layout](values)), directory / "any.h5ad").read_bytes())
    assert [channel.name for channel in sample.channels] == GENES[: values.shape[1]]
    assert sample.is_sparse == (layout != "dense")
    np.testing.assert_array_equal(read_values(sample), values)


def test_data_frame_embedding_is_rejected(tmp_path):
    data = make_anndata(VALUES)
    data.obsm["scores"] = data.to_df()
    with pytest.raises(InputError, match="obsm/scores is a data frame"):
        read_sample(save_h5ad(data, tmp_path / "frame.h5ad")).select_matrix("obsm/scores")


@pytest.mark.parametrize(("name", "factor"), [("X", 1), ("counts", 2), ("layers/counts", 2), ("raw", 3), ("X_pca", 4)])
def test_matrix_is_resolved_by_short_name(tmp_path, name, factor):
    data = make_anndata(VALUES, layers={"counts": 2 * VALUES}, obsm={"X_pca": 4 * VALUES}, raw=make_anndata(3 * VALUES))
    sample = read_sample(save_h5ad(data, tmp_path / "a.h5ad"))
    np.testing.assert_array_equal(read_values(sample.select_matrix(sample.resolve_matrix_name(name))), factor * VALUES)


@given(st.floats(0, 0.999))
def test_truncated_file_is_rejected(content, fraction):
    with pytest.raises(InputError):
        read_sample(content[: int(fraction * len(content))])


@given(st.lists(st.tuples(st.floats(0, 0.999), st.integers(0, 255)), min_size=1, max_size=3))
def test_corrupt_file_raises_error_or_complete_matrix(content, changes):
    corrupted_content = bytearray(content)
    for fraction, byte in changes:
        corrupted_content[int(fraction * len(content))] = byte
    with contextlib.suppress(InputError):
        assert read_values(read_sample(corrupted_content)).shape == VALUES.shape


@pytest.mark.parametrize("link_type", ["link", "external", "virtual"])
def test_external_reference_is_rejected(tmp_path, link_type):
    other_path, path = (save_h5ad(make_anndata(VALUES), tmp_path / name) for name in ("other.h5ad", "a.h5ad"))
    with h5py.File(path, "r+") as file:
        del file["X"]
        if link_type == "link":
            file["X"] = h5py.ExternalLink(other_path, "X")
        elif link_type == "external":
            file.create_dataset("X", VALUES.shape, "f4", external=[(other_path, 0, VALUES.nbytes)])
        else:
            layout = h5py.VirtualLayout(VALUES.shape, "f4")
            layout[:] = h5py.VirtualSource(other_path, "X", VALUES.shape)
            file.create_virtual_dataset("X", layout)
    with pytest.raises(InputError, match="link to other data"):
        read_sample(path)


@pytest.mark.parametrize(("shape", "message"), [((2, 10**6), "genes"), ((10**9, 3), "decompresses")])
def test_small_file_declaring_oversized_matrix_is_rejected(tmp_path, shape, message):
    path = save_h5ad(make_anndata(VALUES), tmp_path / "a.h5ad")
    with h5py.File(path, "r+") as file:
        del file["X"]
        file.create_dataset("X", shape, "f4", compression="gzip")
    with pytest.raises(LimitError, match=message):
        read_sample(path)


def test_out_of_bounds_sparse_index_is_rejected(tmp_path):
    path = save_h5ad(make_anndata(scipy.sparse.csr_matrix(VALUES)), tmp_path / "a.h5ad")
    with h5py.File(path, "r+") as file:
        file["X/indices"][0] = 10**6
    with pytest.raises(InputError, match="cannot be read as h5ad") as raised:
        read_sample(path)
    assert raised.value.code == "bad_h5ad"


@pytest.mark.parametrize(("types", "expected"), [(["B", None], ["B", ""]), ([7, np.nan], ["7", ""]), ([7, 8], "78")])
def test_cell_types_are_equal_from_obs_and_table(tmp_path, types, expected):
    h5ad_sample = read_sample(
        save_h5ad(make_anndata(VALUES, obs={"Cell.Type": pd.Categorical(types)}), tmp_path / "a.h5ad")
    )
    table_sample = read_sample(pd.DataFrame({"note": "x", "CD3": [1.0, 2], "cell_type": types}))
    column = choose_cell_type_column([h5ad_sample, table_sample], None)
    assert column == "Cell.Type"
    assert (
        read_cell_types(h5ad_sample, column).tolist()
        == read_cell_types(table_sample, column).tolist()
        == list(expected)
    )
    with pytest.raises(InputError, match="lineage"):
        choose_cell_type_column([h5ad_sample], "lineage")


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("form", ["object", "view", "backed", "backed view"])
def test_anndata_equals_its_h5ad_file(tmp_path, layout, form):
    data = make_anndata(
        LAYOUTS[layout](VALUES),
        obs={"cell_type": [None, "B"], "cluster": [np.nan, 7]},
        layers={"spliced": 5 * VALUES, "counts": LAYOUTS[layout](2 * VALUES)},
        obsm={"X_pca": 4 * VALUES},
        raw=make_anndata(LAYOUTS[layout](3 * VALUES)),
    )
    stored_data = data[1:].copy() if form.endswith("view") else data.copy()
    expected = read_sample(save_h5ad(stored_data, tmp_path / "expected.h5ad"))
    if form.startswith("backed"):
        data = anndata.read_h5ad(save_h5ad(data, tmp_path / "backed.h5ad"), backed="r")
    source = data[1:] if form.endswith("view") else data
    sample = read_sample(source)
    for name in ("X", "raw/X", "layers/counts", "layers/spliced", "obsm/X_pca"):
        selected_sample, expected_selected_sample = sample.select_matrix(name), expected.select_matrix(name)
        assert (selected_sample.channels, selected_sample.is_sparse) == (
            expected_selected_sample.channels,
            expected_selected_sample.is_sparse,
        )
        np.testing.assert_array_equal(read_values(selected_sample), read_values(expected_selected_sample))
    for column in ("cell_type", "cluster"):
        assert read_cell_types(sample, column).tolist() == read_cell_types(expected, column).tolist()
    assert source.is_view == form.endswith("view")


def test_duplicate_sparse_entries_are_summed_without_modifying_anndata():
    data = make_anndata(scipy.sparse.csr_matrix(([1.0, 2, 4], [2, 0, 2], [0, 3]), shape=(1, 3)))
    assert read_values(read_sample(data)).tolist() == [[2, 0, 5]]
    assert (data.X.data.tolist(), data.X.indices.tolist()) == ([1, 2, 4], [2, 0, 2])


def test_anndata_without_matrix_is_rejected():
    with pytest.raises(InputError) as raised:
        read_sample(anndata.AnnData(obs=pd.DataFrame(index=["a"])))
    assert raised.value.code == "missing_matrix"


def test_select_rows_is_equal_for_anndata_and_table():
    data = make_anndata(scipy.sparse.csr_matrix(VALUES), obs={"cell_type": ["T", "B"]})
    for source in (data, data.to_df().assign(cell_type=["T", "B"])):
        subset = read_sample(source).select_rows(np.array([1]))
        np.testing.assert_array_equal(read_values(subset), VALUES[1:])
        assert (read_cell_types(subset, "cell_type").tolist(), subset.is_sparse) == (["B"], source is data)


def list_names(sample):
    return [channel.name for channel in sample.channels]


@pytest.mark.parametrize("has_reference", [True, False], ids=["anndata 0.7", "SeuratDisk"])
def test_legacy_categories_are_decoded(tmp_path, has_reference):
    path = save_h5ad(make_anndata(VALUES), tmp_path / "a.h5ad")
    with h5py.File(path, "r+") as file:
        for name, column, codes, labels in [("obs", "label", [1, -1], "xy"), ("var", "_index", [2, 0, 1], "ABC")]:
            del file[name]
            frame = file.create_group(name)
            frame.attrs.update({"_index": "_index", "encoding-type": "dataframe", "encoding-version": "0.1.0"})
            frame.attrs["column-order"] = [column] if name == "obs" else []
            frame[column] = np.array(codes, np.int8)
            categories = frame.create_dataset(f"__categories/{column}", data=list(labels), dtype=h5py.string_dtype())
            if has_reference:
                frame[column].attrs["categories"] = categories.ref
        file["obs"].create_dataset("_index", data=["a", "b"], dtype=h5py.string_dtype())
    sample = read_sample(path)
    assert (sample.text_columns["label"]().tolist(), list_names(sample)) == (["y", ""], ["C", "A", "B"])


def test_categorical_obs_index_is_read(tmp_path):
    path = save_h5ad(make_anndata(VALUES), tmp_path / "a.h5ad")
    with h5py.File(path, "r+") as file:
        anndata.io.write_elem(file["obs"], "_index", pd.Categorical(["a", "b"]))
    np.testing.assert_array_equal(read_values(read_sample(path)), VALUES)


@pytest.mark.parametrize(
    ("column", "types", "expected_columns"),
    [
        ("feature_types", ["Gene Expression", "Antibody Capture", "Gene Expression"], [0, 2]),
        ("feature_types", ["ADT", "GEX", "GEX"], [1, 2]),
        ("feature_types", ["Antibody Capture"] * 3, [0, 1, 2]),
        ("feature_type", ["protein_coding", "lncRNA", "protein_coding"], [0, 1, 2]),
    ],
)
def test_antibodies_with_genes_are_excluded(tmp_path, column, types, expected_columns):
    data = make_anndata(scipy.sparse.csr_matrix(VALUES))
    data.var[column] = types
    for source in (data, save_h5ad(data.copy(), tmp_path / "a.h5ad")):
        sample = read_sample(source)
        assert list_names(sample) == [GENES[index] for index in expected_columns]
        np.testing.assert_array_equal(read_values(sample), VALUES[:, expected_columns])


def test_ensembl_index_matches_by_symbol_and_by_id(tmp_path):
    ids = [f"ENSG{number:011}" for number in range(3)]
    data = make_anndata(VALUES, ids)
    data.var["feature_name"] = pd.Categorical(["CD4", None, "CD8A"])
    channels = read_sample(save_h5ad(data, tmp_path / "a.h5ad")).channels
    assert match_markers([Marker(name, name) for name in ("CD8A", ids[1], ids[0])], channels) == [2, 1, 0]


def test_aliases_apply_to_every_matrix():
    sample = read_sample(make_anndata(VALUES, layers={"counts": VALUES}), aliases={"CD4": ["G1"]})
    assert match_markers([Marker("CD4", "CD4")], sample.select_matrix("layers/counts").channels) == [1]


@pytest.mark.parametrize(
    ("uns", "has_matrix"),
    [
        ({"meta": {"spill": pd.DataFrame([[1, 0.2], [0, 1]], ["G0", "G1"], ["G0", "G1"])}}, True),
        ({"meta": {"$SPILLOVER": "2,G0,G1,1,0.2,0,1"}}, True),
        ({"spillover_matrix": np.array([[1, 0.2], [0, 1]])}, True),
        ({"meta": {"spill": np.eye(2)}}, False),
    ],
)
def test_spillover_matrix_in_uns_is_detected(tmp_path, uns, has_matrix):
    data = make_anndata(VALUES, uns=uns)
    for source in (data, save_h5ad(data, tmp_path / "a.h5ad")):
        assert isinstance(read_sample(source).spillover, UnusableSpillover) == has_matrix


@pytest.mark.parametrize("version", [2, 3])
def test_cell_ranger_hdf5_is_read(tmp_path, version):
    matrix = scipy.sparse.csc_array(VALUES.T.astype(np.int32))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        group = file.create_group("matrix" if version == 3 else "GRCh38")
        group.update(data=matrix.data, indices=matrix.indices, indptr=matrix.indptr, shape=matrix.shape)
        group["barcodes"] = np.array([b"AA-1", b"AC-1"])
        group["features/name" if version == 3 else "gene_names"] = np.array([b"CD4", b"CD4", b"CD8A"])
        if version == 3:
            group["features/feature_type"] = np.array([b"Gene Expression"] * 2 + [b"Antibody Capture"])
    sample = read_sample((tmp_path / "a.h5").read_bytes())
    gene_count = 2 if version == 3 else 3
    assert list_names(sample) == ["CD4", "CD4-1", "CD8A"][:gene_count]
    np.testing.assert_array_equal(read_values(sample), VALUES[:, :gene_count])


def write_matrix_directory(directory, prefix=""):
    directory.mkdir()
    with gzip.open(directory / f"{prefix}matrix.mtx.gz", "wb") as file:
        scipy.io.mmwrite(file, scipy.sparse.coo_array(VALUES.T.astype(int)))
    features = "".join(f"ENSG{index}\t{gene}\tGene Expression\n" for index, gene in enumerate(GENES[:3]))
    (directory / f"{prefix}features.tsv.gz").write_bytes(gzip.compress(features.encode()))
    return directory / f"{prefix}matrix.mtx.gz"


def test_directories_are_samples_of_a_manifest(tmp_path):
    write_matrix_directory(tmp_path / "S1")
    write_matrix_directory(tmp_path / "geo", "GSM2_")
    make_anndata(scipy.sparse.csr_matrix(VALUES)).write_zarr(tmp_path / "S3.zarr")
    (tmp_path / "manifest.csv").write_text("sample\nS1\nGSM2\nS3\n")
    manifest = read_manifest(tmp_path / "manifest.csv", ManifestOptions(), labelled=False)
    assert [row.file.name for row in manifest.rows] == ["S1", "GSM2_matrix.mtx.gz", "S3.zarr"]
    for row in manifest.rows:
        sample = manifest.read_sample(row.file)
        assert (list_names(sample), read_values(sample).tolist()) == (GENES[:3], VALUES.tolist())


def test_zarr_store_is_a_cohort(tmp_path):
    make_anndata(VALUES, obs={"donor": ["a", "b"], "label": ["x", "y"]}).write_zarr(tmp_path / "cohort.zarr")
    rows = read_manifest(tmp_path / "cohort.zarr", ManifestOptions()).rows
    assert [(row.subject, row.label) for row in rows] == [("a", "x"), ("b", "y")]


def test_matrix_market_bytes_are_rejected_with_remedy(tmp_path):
    with pytest.raises(InputError, match=r"filtered_feature_bc_matrix\.h5") as raised:
        read_sample(write_matrix_directory(tmp_path / "S1").read_bytes())
    assert raised.value.code == "unknown_format"
