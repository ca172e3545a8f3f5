import numpy as np
import pandas as pd
import pytest

from cytoserve.data.io.fcs.writer import write_fcs
from cytoserve.data.io.reading import read_sample
from cytoserve.data.sample import Channel
from cytoserve.errors import InputError

IDS = np.repeat([1, 2, 3, 4], 50)
JITTER = np.random.default_rng(0).normal(0, 0.1, len(IDS))
WRITERS = {
    "frame": lambda frame: frame,
    "csv": lambda frame: frame.to_csv(index=False).encode(),
    "fcs": lambda frame: write_fcs(frame.to_numpy(float), list(map(Channel, frame))),
}


@pytest.mark.parametrize(
    ("file_format", "column", "values"),
    [
        ("frame", "patient", [f"P{number}" for number in IDS]),
        ("csv", "File name", [f"{number}.fcs" for number in IDS]),
        ("csv", "OmiqFileIndex", np.random.default_rng(0).permutation(IDS)),
        ("frame", "participant_id", IDS),
        ("csv", "Sample #", IDS),
        ("csv", "Original_File", IDS),
        ("fcs", "File_scattered", IDS + JITTER),
        ("fcs", "SampleID", IDS),
        ("fcs", "SampleID", IDS + JITTER),
    ],
)
def test_pooled_samples_are_rejected_and_each_separately_is_accepted(file_format, column, values):
    frame = pd.DataFrame({"CD3": JITTER, column: values})
    with pytest.raises(InputError, match=column) as raised:
        read_sample(WRITERS[file_format](frame)).check_single_sample(None)
    assert raised.value.code == "several_samples"
    read_sample(WRITERS[file_format](frame[frame[column] == values[0]])).check_single_sample(None)


@pytest.mark.parametrize("append", [False, True])
def test_sample_ids_in_frame_index_are_checked(append):
    frame = pd.DataFrame({"CD3": JITTER, "sample_id": IDS}).set_index("sample_id", append=append)
    with pytest.raises(InputError, match="sample_id has 4 values"):
        read_sample(frame).check_single_sample(None)
    read_sample(frame.iloc[:50]).check_single_sample(None)


@pytest.mark.parametrize("columns", [{"SampleID": 1 + JITTER}, {"sample": "S1", "file": IDS}])
def test_one_sample_with_jittered_id_or_several_files_is_accepted(columns):
    assert read_sample(pd.DataFrame({"CD3": JITTER, **columns})).check_single_sample(None) is None
