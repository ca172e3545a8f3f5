import pytest

from cytoserve.data.io.marker_list import read_marker_file


@pytest.mark.parametrize("text", ["CD3\r\n\r\nCD4 \r\n", "CD3; CD4", "Panel 1\nChannel;Marker\nFL1;CD3\nFL2;CD4"])
def test_marker_file_formats_produce_equal_markers(tmp_path, text):
    (path := tmp_path / "markers.txt").write_text(text)
    assert read_marker_file(path) == ["CD3", "CD4"]
