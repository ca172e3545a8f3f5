import zipfile

import openpyxl
import pytest

from cytoserve.data.io.spreadsheet import MAX_BYTES
from cytoserve.data.manifest.cases import group_cases
from cytoserve.data.manifest.classes import assign_classes
from cytoserve.data.manifest.files import FileLocator
from cytoserve.data.manifest.reading import ManifestOptions, read_manifest
from cytoserve.errors import InputError
from cytoserve.preprocessing.covariates import find_covariate_errors

EXPECTED_ROWS = [("a.fcs", "Müller", "aml", 0.052), ("b.fcs", "P2", "healthy", 0)]


@pytest.fixture
def parse_manifest(tmp_path):
    for name in "abc":
        (tmp_path / f"{name}.fcs").touch()

    def parse_manifest(content, covariates=(), **options):
        (path := tmp_path / "sheet").write_bytes(content.encode() if isinstance(content, str) else content)
        return read_manifest(path, ManifestOptions(**options), covariates)

    return parse_manifest


def get_row_values(manifest):
    assert not join_errors(manifest)
    return [(row.file.name, row.subject, row.label, row.burden) for row in manifest.rows]


def join_errors(manifest):
    return " ".join([*manifest.column_errors, *(message for row in manifest.rows for message in row.error_messages)])


def write_workbook(directory, sheets, percent_cell=None):
    workbook = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    if percent_cell:
        sheet[percent_cell].number_format = "0.0%"
    workbook.save(directory / "book.xlsx")
    return (directory / "book.xlsx").read_bytes()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        "file,subject,label,burden\na.fcs,Müller,aml,0.052\nb.fcs,P2,healthy,0\n",
        "Cohort, 2024;;\r\n\r\nFile Name;Patient ID;DIAGNOSIS;Burden\r\nA.FCS;Müller;aml;5,2 %\r\n;;\r\nb;P2;healthy;0",
        "Sample\tDonor\tGroup\tBurden (%)\nC:\\Lab\\a.fcs\tMüller \taml\t5.2\n.\\b.fcs\tP2\thealthy\t0\n",
    ],
)
def test_dialects_and_encodings_produce_equal_rows(parse_manifest, text, encoding):
    assert get_row_values(parse_manifest(text.encode(encoding))) == EXPECTED_ROWS


def test_unsupported_encoding_preserves_subjects_distinct(parse_manifest):
    text = "file,subject\ns0.fcs,Müller\ns1.fcs,Möller"
    assert len({row.subject for row in parse_manifest(text.encode("cp1252")).rows}) == 2
    with pytest.raises(InputError, match="CSV UTF-8"):
        parse_manifest(text.encode("utf-32"))


def test_workbook_sheet_is_detected_and_percent_format_is_applied(parse_manifest, tmp_path):
    rows = [["Study"], ["file", "subject", "label", "Burden (%)"], *EXPECTED_ROWS]
    assert (
        get_row_values(parse_manifest(write_workbook(tmp_path, {"Notes": [["hello"]], "Data": rows}, "D3")))
        == EXPECTED_ROWS
    )
    ambiguous_workbook = write_workbook(tmp_path, {"Old": rows[:3], "New": rows}, "D3")
    with pytest.raises(InputError, match=r"Old, New .*`sheet`"):
        parse_manifest(ambiguous_workbook)
    assert get_row_values(parse_manifest(ambiguous_workbook, sheet="new")) == EXPECTED_ROWS


def test_corrupt_or_oversized_workbook_is_rejected(parse_manifest, tmp_path):
    with pytest.raises(InputError, match="xlsx"):
        parse_manifest(write_workbook(tmp_path, {"Data": EXPECTED_ROWS})[:-200])
    with zipfile.ZipFile(tmp_path / "large", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", bytes(MAX_BYTES + 1))
    with pytest.raises(InputError, match="decompressed"):
        parse_manifest((tmp_path / "large").read_bytes())


@pytest.mark.parametrize(
    ("header", "cells", "expected"),
    [
        ("burden", ["0.5", "0.01", "NA"], [0.5, 0.01, None]),
        ("burden %", ["0.5", "0.01", "0"], [0.005, 0.0001, 0]),
        ("burden\uff08\uff05\uff09", ["0.5", "0.01", "0"], [0.005, 0.0001, 0]),
        ("burden\uff08fraction\uff09", ["0.5", "0.01", "0"], [0.5, 0.01, 0]),
        ("burden", ["0.5\uff05", "0.01\uff05", "0"], [0.005, 0.0001, 0]),
        ("burden", ["45", "3", "0.5"], [0.45, 0.03, 0.005]),
        ("burden", ["0.2", "0.3", "1.5"], None),
        ("burden", ["5%", "0.3", "0"], None),
        ("MRD burden", ["0.5", "0.01", "0"], None),
    ],
)
def test_burden_unit_is_inferred_or_required(parse_manifest, header, cells, expected):
    text = f"file,subject,label,{header}\n" + "".join(
        f"{name},{name},x,{cell}\n" for name, cell in zip("abc", cells, strict=True)
    )
    if expected is None:
        assert "burden_unit=" in join_errors(parse_manifest(text))
        assert get_row_values(parse_manifest(text, burden_unit="percent"))[1][3] == pytest.approx(float(cells[1]) / 100)
    else:
        assert [values[3] for values in get_row_values(parse_manifest(text))] == expected


def test_spellings_of_one_name_are_unified(parse_manifest):
    manifest = parse_manifest("file,subject,label,tube\na,P01,1,M1\nb,p01\u00a0,1.0,m1\nc,P01\u200b,1,M1\n")
    assert {(row.subject, row.label, row.tube) for row in manifest.rows} == {("P01", "1", "M1")}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,subject,diagnosis,outcome\na,P1,x,y", "diagnosis (column 3) and outcome (column 4)"),
        ("file,subject,patient,label\na,P1,x,y", "could each be the subject"),
        ("file,subject,label\na,P01,x\nb,P-1,y", "may be one subject"),
        ("file,subject,label\na,P1,B-ALL\nb,P2,ball.", "may be one label"),
        ("file,subject,label\na,P1,#N/A", "line 2: label is #N/A"),
        ("file,subject,label,burden,note\na,P1,x,0,05,\nb,P2,y,0,", "line 2: the row has more cells"),
    ],
)
def test_ambiguous_or_invalid_content_is_reported(parse_manifest, text, message):
    assert message in join_errors(parse_manifest(text))


def test_unclosed_quotation_mark_is_rejected(parse_manifest):
    with pytest.raises(InputError, match="line 2"):
        parse_manifest('file,subject,label,note\na,P1,x,"see\nb,P2,y,\n')


def test_numeric_covariates_are_parsed_and_validated(parse_manifest):
    manifest = parse_manifest("file;subject;label;age;wbc\na;P1;x;61,5;44.100\nb;P2;y;1,250;900", ["age", "wbc"])
    assert [row.covariates["age"] for row in manifest.rows] == ["61.5", "1.25"]
    assert "wbc 44.100 could be decimal" in join_errors(manifest)
    assert len(find_covariate_errors("age", {"line 2": "61", "line 3": "n/a", "line 4": "70 y", "line 5": "8"})) == 2
    assert find_covariate_errors("risk", {"line 2": "high", "line 3": "none", "line 4": "unknown"}) == []


@pytest.mark.parametrize(
    ("cell", "hints", "expected"),
    [
        ("S1", [], "2024_S1_blood.fcs"),
        ("s10", [], "S10.fcs"),
        ("S10.fcs#2", [], "S10.fcs#2"),
        ("S2", ["m2"], "run/S2_M2.fcs"),
        ("D:\\x\\RUN\\S2_M1.fcs", [], "run/S2_M1.fcs"),
        ("S2", [], "could be any of run/S2_M1.fcs, run/S2_M2.fcs"),
        ("S", [], "no such file"),
        ("7", [], "no such file"),
        ("other/S10.fcs", [], "no such file"),
        ("other/S2_M1.fcs", [], "no such file"),
    ],
)
def test_sample_id_matches_only_if_unambiguous(tmp_path, cell, hints, expected):
    (tmp_path / "run").mkdir()
    for name in ("2024_S1_blood.fcs", "S10.fcs", "run/S2_M1.fcs", "run/S2_M2.fcs", "Tube_7.fcs"):
        (tmp_path / name).touch()
    locator = FileLocator(tmp_path / "sheet.csv", None)
    if " " in expected:
        with pytest.raises(InputError, match=expected):
            locator.find_file(cell, hints)
    else:
        assert locator.find_file(cell, hints) == tmp_path / expected


@pytest.mark.parametrize(
    ("labels", "labels_with_burden", "positive"),
    [
        (["AML", "Healthy donor"], [], "AML"),
        (["1.0", "0"], [], "1.0"),
        (["MRD+", "MRD-"], [], "MRD+"),
        (["relapse", "no relapse"], [], "relapse"),
        (["A", "B"], ["A"], "A"),
        (["1", "2"], [], None),
        (["non-Hodgkin", "reactive"], [], None),
        (["control", "aml"], ["control"], None),
    ],
)
def test_positive_class_is_inferred_or_required(labels, labels_with_burden, positive):
    if positive is None:
        with pytest.raises(InputError, match="`positive`") as raised:
            assign_classes(labels, None, requires_positive=True, labels_with_burden=labels_with_burden)
        assert raised.value.code == "positive_class"
    else:
        assert (
            assign_classes(labels, None, requires_positive=True, labels_with_burden=labels_with_burden)[0][1]
            == positive
        )


def test_unlabelled_rows_with_same_file_are_flagged(tmp_path):
    for name in ("P1_day0.fcs", "P2_day0.fcs"):
        (tmp_path / name).touch()
    (path := tmp_path / "sheet.csv").write_text("sample,visit\nP1,day0\nP1,day28\nP2,day0")
    rows = read_manifest(path, ManifestOptions(), labelled=False).rows
    assert [bool(row.error_messages) for row in rows] == [True, True, False]
    assert "P1_day0.fcs is the file of lines 2, 3" in rows[1].error_messages[0]


def test_tubes_of_one_sample_id_form_one_case(tmp_path):
    for name in ("S1_M1.fcs", "S1_M2.fcs", "S2_M1.fcs", "S2_M2.fcs"):
        (tmp_path / name).touch()
    (path := tmp_path / "sheet.csv").write_text("sample,tube\nS1,M1\nS2,M1\ns1,M2\nS2,M2")
    cases = group_cases(read_manifest(path, ManifestOptions(), labelled=False).rows, longitudinal=False)
    assert [(case.id, [row.line for row in case.rows]) for case in cases] == [("S1", [2, 4]), ("S2", [3, 5])]


@pytest.mark.parametrize("cell", ["101", "101.fcs"])
def test_id_without_its_leading_zeros_gets_suggestion(tmp_path, cell):
    for name in ("00101.fcs", "1010.fcs"):
        (tmp_path / name).touch()
    with pytest.raises(InputError, match=r"may be 00101\.fcs, because") as raised:
        FileLocator(None, tmp_path).find_file(cell)
    assert raised.value.code == "file_not_found"


def test_class_cannot_have_the_label_of_no_call():
    labels = ["healthy", "Indeterminate", "aml"]
    with pytest.raises(InputError, match="reserved") as raised:
        assign_classes(labels, None, requires_positive=False)
    assert raised.value.code == "bad_manifest"
    assert assign_classes(labels, "aml", requires_positive=True) == (["not aml", "aml"], [0, 0, 1])
