import pytest

from cytoserve.data.io.spillover_matrix import read_spillover_matrix
from cytoserve.errors import InputError


@pytest.mark.parametrize(
    "text",
    [
        "FITC-A,PE-A\n1,0.2\n0.01,1\n",
        ",FITC-A :: CD3,PE-A :: CD4\nFITC-A :: CD3,1,0.2\nPE-A :: CD4,0.01,1\n",
        "Matrix 3\n\nDye;FITC-A;PE-A;\nPE-A;1,0;100;\nFITC-A;100;20;\n",
        "FITC-A\tPE-A\nFITC\t100%\t20%\nPE\t1%\t100%\n",
        "Fluorochrome,- % Fluorochrome,Spectral Overlap\nPE,FITC,20\nFITC,PE,1\n",
    ],
)
def test_export_formats_produce_equal_matrix(tmp_path, text):
    (path := tmp_path / "matrix.csv").write_text(text)
    spillover = read_spillover_matrix(path)
    assert (spillover.detectors, spillover.matrix) == (["FITC-A", "PE-A"], [[1, 0.2], [0.01, 1]])


@pytest.mark.parametrize("body", ["1,-0.2\n-0.001,1", "0.2,1\n1,0.01", "1,0.2", "1,\n0.01,1"])
def test_inverse_or_incomplete_matrix_is_rejected(tmp_path, body):
    (path := tmp_path / "matrix.csv").write_text(f"FITC-A,PE-A\n{body}")
    with pytest.raises(InputError, match=r"matrix\.csv"):
        read_spillover_matrix(path)


@pytest.mark.parametrize(
    "text",
    [
        ",FITC-A,PE-A\n,-,-\nFITC-A,1,0.2\nPE-A,0.01,1\n",
        "FITC-A,PE-A,dye\n0.01,1,PE-A\n1,0.2,FITC-A\n",
        ",FITC-A,PE-A,note\nFITC-A,1,0.2,new lot\nPE-A,0.01,1,\n",
    ],
)
def test_named_rows_are_parsed_among_units_and_notes(tmp_path, text):
    (tmp_path / "matrix.csv").write_text(text)
    matrix = read_spillover_matrix(tmp_path / "matrix.csv")
    assert (matrix.detectors, matrix.matrix) == (["FITC-A", "PE-A"], [[1, 0.2], [0.01, 1]])


@pytest.mark.parametrize(
    ("body", "location"),
    [
        ("A,1,0.2,0\nB,n/a,1,0.1\nC,0,0.3,1", "line 3, column 2 is n/a"),
        ("A,1,0.2,0\nB,0.1,1,\nC,0,0.3,1", "line 3, column 4 is empty"),
        ("C,x,0.3,1\nB,0.1,1,0.1\nA,1,0.2,0", "line 2, column 2 is x"),
    ],
)
def test_invalid_cell_is_located_and_submatrix_is_not_accepted(tmp_path, body, location):
    (path := tmp_path / "matrix.csv").write_text(f"Dye,A,B,C\n{body}")
    with pytest.raises(InputError, match=location):
        read_spillover_matrix(path)


def test_matrix_with_row_numbers_is_parsed(tmp_path):
    (path := tmp_path / "matrix.csv").write_text(",A,B\n0,1,0.2\n1,0.01,1")
    assert read_spillover_matrix(path).matrix == [[1, 0.2], [0.01, 1]]
