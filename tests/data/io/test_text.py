"""Manifests, sample tables and cell labels use the same decoding and candidate separators."""

import numpy as np
import pytest

from cytoserve.data.io.text import decode_text, detect_separators, split_records
from cytoserve.training.cohort.cell_labels import attach_cell_labels
from cytoserve.training.cohort.loading import load_cohort
from cytoserve.training.cohort.options import CohortOptions
from tests.support import cohorts


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_quoted_records_are_split_in_each_encoding(encoding):
    text = decode_text('name;note\r\nMüller;"a;\nb"\r\n'.encode(encoding))
    assert detect_separators(text) == [",", ";"]
    assert list(split_records(text, ";")) == [(1, ["name", "note"]), (3, ["Müller", "a;\nb"])]


@pytest.mark.parametrize(
    ("header", "row_format", "encoding"),
    [
        ("blast; manual|gate", "{label}", "utf-8"),
        ("blast", "{label}\t", "utf-16"),
        (",0", "{index},{label}", "utf-8-sig"),
        ('"";"x"', '"{index}";{label}', "utf-8"),
        ("\tblast", "{index}\t{label}", "utf-8"),
    ],
)
def test_cell_label_dialects_produce_equal_labels(tmp_path, header, row_format, encoding):
    cohort = load_cohort(cohorts.write_binary_cohort(tmp_path, subject_count=2, cell_count=50), None, CohortOptions())
    sample = cohort.cases[1].case.samples[0].sample
    expected = np.arange(len(sample)) % 2
    lines = [header, *(row_format.format(index=index, label=label) for index, label in enumerate(expected))]
    (label_directory := tmp_path / "labels").mkdir()
    (label_directory / "s1.csv").write_text("\n".join(lines), encoding=encoding)
    np.testing.assert_array_equal(attach_cell_labels(cohort, label_directory).cell_labels[sample.name], expected)
