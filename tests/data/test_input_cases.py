"""Runs each directory of `input-cases`, and asserts the result that its README states."""

import pytest

import cytoserve
from cytoserve.data.io.reading import read_sample
from cytoserve.data.manifest.reading import ManifestOptions, read_manifest
from cytoserve.errors import InputError
from tests.support.commands import run_cli


def train_predictor(cohort, model="means-lr"):
    return cytoserve.train(cohort, model=model, folds=0).predictor


def predict_label(predictor, source, **options):
    """Return the predicted label, or the code of the error."""
    try:
        return predictor.predict(source, **options).prediction.label
    except InputError as error:
        return error.code


def assert_equal_predictions(predictor, sources, **options):
    first, *other_predictions = (predictor.predict(source, **options).prediction for source in sources)
    for prediction in other_predictions:
        assert prediction.label == first.label
        assert prediction.probabilities == pytest.approx(first.probabilities, abs=1e-3)


def check_cohort(path, *options):
    (record,) = run_cli("check", path, "--json", "--folds", 0, *options).records
    return record


def check_aurora(directory):
    predictor = train_predictor(directory / "manifest.csv")
    assert_equal_predictions(predictor, [directory / name for name in ("new.fcs", "new-saved-in-r.fcs", "new.csv")])
    assert check_cohort(directory / "from-r.csv")["ok"]


def check_bookkeeping(directory):
    assert predict_label(train_predictor(directory / "manifest.csv"), directory / "new.fcs") in ("healthy", "CLL")
    assert train_predictor(directory / "names.csv").card.tubes[0].panel.names == ["CD3", "CD19"]


def check_antibodies(directory):
    predictor = train_predictor(directory / "cohort.h5ad")
    assert_equal_predictions(predictor, sorted(directory.glob("healthy-*.h5ad")))
    assert predict_label(predictor, directory / "with-CD4-antibody.h5ad") in predictor.card.classes
    assert len(read_sample(directory / "cohort-with-antibodies.h5ad").channels) == 200


def check_dropped_zeros(directory):
    assert "0101.fcs" in check_cohort(directory / "manifest.csv")["problems"][0]["message"]


def check_channel_names(directory):
    predictor = train_predictor(directory / "manifest.csv")
    names = ["flowjo9.fcs", "marker-and-dye.fcs", "through-r.csv", "decimal-comma-matrix.fcs"]
    results = [predictor.predict(directory / name) for name in names]
    results.append(predictor.predict(directory / "marker-and-detector.csv", compensated=True))
    for result in results:
        assert (result.prediction.label, round(result.prediction.probabilities["CLL"], 2)) == ("CLL", 0.62)
        assert "other_detector" not in [flag.code for flag in result.flags]


def check_facsdiscover(directory):
    stains = ["CD3", "CD19", "CD45", "CD5", "PD-1", "CD4"]
    for options in ([], ["--markers", ",".join(stains)], ["--compensation", "none"]):
        assert check_cohort(directory / "manifest.csv", *options)["ok"]
    names = train_predictor(directory / "manifest.csv").card.tubes[0].panel.names
    assert names == ["FSC-A", "SSC (Violet)-A", "LightLoss (Violet)-A", *stains, "Size (FSC)"]


def check_uncompensated_h5ad(directory):
    assert "uns/meta/spill" in check_cohort(directory / "manifest.csv")["problems"][0]["message"]
    assert check_cohort(directory / "manifest.csv", "--compensated")["ok"]
    assert check_cohort(directory / "manifest.csv", "--compensation", "none")["ok"]


def check_old_categories(directory):
    for name in ("current", "0.7", "seuratdisk"):
        assert check_cohort(directory / f"cohort-{name}.h5ad")["classes"] == ["healthy", "covid"]
    manifest = read_manifest(directory / "numbered-samples-0.7.h5ad", ManifestOptions(), labelled=False)
    assert [row.sample_id for row in manifest.rows] == list("12345678")
    first_sample = manifest.read_sample(manifest.rows[0].file)
    assert predict_label(train_predictor(directory / "cohort-current.h5ad"), first_sample) == "healthy"
    predictor = train_predictor(directory / "cohort-0.7.h5ad", "proportions-lasso")
    assert predict_label(predictor, directory / "healthy-no-b-cells-0.7.h5ad") == "healthy"


def check_normalisation(directory):
    predictor = train_predictor(directory / "manifest.csv")
    labels = [predict_label(predictor, directory / f"healthy-{name}.h5ad") for name in ("10000", "median", "scaled")]
    assert labels == ["healthy", "healthy", "wrong_scale"]
    assert_equal_predictions(predictor, [directory / "healthy-10000.h5ad", directory / "healthy-median.h5ad"])


def check_height(directory):
    predictor = train_predictor(directory / "manifest.csv")
    names = ["cll-area", "cll-height", "healthy-area", "healthy-matrix-on-height"]
    labels = [predict_label(predictor, directory / f"{name}.fcs") for name in names]
    assert labels == ["CLL", "wrong_detector", "healthy", "missing_spillover"]


def check_pooled_samples(directory):
    predictor = train_predictor(directory / "manifest.csv")
    names = ["fourth-alone.fcs", "four-samples.fcs", "four-patients.csv", "two-files-end-to-end.fcs"]
    assert [predict_label(predictor, directory / name) for name in names] == ["CLL", *["several_samples"] * 3]


def check_single_cell_files(directory):
    predictor = train_predictor(directory / "cohort.h5ad")
    assert predict_label(predictor, directory / "raw-droplets.h5ad") == "unfiltered_droplets"
    for name in ("ensembl-index.h5ad", "counts-in-raw.h5ad"):
        assert predict_label(predictor, directory / name) in predictor.card.classes
    (record,) = run_cli("inspect", directory / "filtered_feature_bc_matrix.h5", "--json").records
    assert (record["events"], len(record["channels"]), "Cell Ranger" in record["notes"][0]) == (1107, 507, True)


CHECKS = {
    "aurora-near-identity-matrix": check_aurora,
    "bookkeeping-columns-as-markers": check_bookkeeping,
    "cite-seq-antibodies": check_antibodies,
    "excel-dropped-zeros": check_dropped_zeros,
    "exported-channel-names": check_channel_names,
    "facsdiscover-spectra-in-spill": check_facsdiscover,
    "h5ad-cytometry-uncompensated": check_uncompensated_h5ad,
    "h5ad-old-categories": check_old_categories,
    "h5ad-other-normalisation": check_normalisation,
    "height-read-as-area": check_height,
    "pooled-fcs-and-csv": check_pooled_samples,
    "single-cell-refusals": check_single_cell_files,
}


def test_every_directory_has_a_check(real_data):
    assert {path.name for path in (real_data / "input-cases").iterdir() if path.is_dir()} == set(CHECKS)


@pytest.mark.parametrize("name", CHECKS)
def test_directory_produces_expected_result(real_data, name):
    CHECKS[name](real_data / "input-cases" / name)
