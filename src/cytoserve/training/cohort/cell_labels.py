"""Reads a lab's manual gates as a label for each event of some of a cohort's samples."""

import csv
import io
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from cytoserve.data.arrays import Floats
from cytoserve.data.io.reading import split_data_set
from cytoserve.data.io.text import decode_text, detect_separators, split_records
from cytoserve.data.manifest.values import make_text_key
from cytoserve.data.sample import Sample
from cytoserve.errors import InputError, raise_if_errors
from cytoserve.training.cohort.loading import Cohort

LABEL_FILE_SUFFIXES = (".csv", ".tsv", ".txt", ".parquet", ".npy")
LABEL_VALUES = {"1": 1.0, "true": 1.0, "yes": 1.0, "0": 0.0, "false": 0.0, "no": 0.0}
PROBE_CHARACTERS = 4096


def attach_cell_labels(cohort: Cohort, directory: Path) -> Cohort:
    """Return `cohort` with the labels in `directory`, where `a.csv` or `a.npy` labels the sample `a.fcs`.

    A sample need not have a label file.

    Raises:
        InputError: `bad_cell_labels` if a label file is invalid, or none matches a sample.
    """
    samples_by_stem = defaultdict(list)
    for labelled_case in cohort.cases:
        for case_sample in labelled_case.case.samples:
            name, data_set_suffix = split_data_set(case_sample.sample.name)
            stem = Path(name.removesuffix(".gz")).stem + data_set_suffix
            samples_by_stem[make_text_key(stem)].append((case_sample.sample, labelled_case.label))
    cell_labels: dict[str, Floats] = {}
    messages = []
    for path in sorted(path for path in directory.glob("[!.]*") if path.suffix.lower() in LABEL_FILE_SUFFIXES):
        matches = samples_by_stem.get(make_text_key(path.stem), [])
        try:
            if len(matches) > 1 or any(sample.name in cell_labels for sample, _ in matches):
                raise _make_error("several samples, or several files of labels, have this name. Use unique names.")
            for sample, case_label in matches:
                cell_labels[sample.name] = _read_labels(path, sample)
                if case_label == 0 and (cell_labels[sample.name] == 1).any():
                    raise _make_error(f"the file marks cells as pathological in a case labelled {cohort.classes[0]}.")
        except InputError as error:
            messages.append(f"{path}: {error.message}")
    raise_if_errors("bad_cell_labels", "Cell label validation failed with {errors}:", messages)
    if not cell_labels:
        raise _make_error(f"no file in {directory} matches a sample's name: a.fcs requires a.csv or a.npy.")
    return replace(cohort, cell_labels=cell_labels)


def _read_labels(path: Path, sample: Sample) -> Floats:
    try:
        table = _read_table(path)
    except (ValueError, OSError, EOFError, pa.ArrowException) as error:
        raise _make_error(f"the file is not one column of labels ({str(error).strip()[:100]}).") from None
    if table.shape[1] != 1:
        raise _make_error(f"the file has {table.shape[1]} columns. Keep only the column of labels.")
    codes, values = pd.factorize(table.iloc[:, 0], use_na_sentinel=False)
    labels: Floats = np.array([LABEL_VALUES.get(make_text_key(str(value)), np.nan) for value in values], np.float32)[
        codes
    ]
    # Skip a header. pandas writes the header `0` for an unnamed column.
    if len(labels) and (np.isnan(labels[0]) or (len(labels) == len(sample) + 1 and values[0] == "0")):
        labels = labels[1:]
        codes = codes[1:]
    if len(invalid_rows := np.flatnonzero(np.isnan(labels))):
        text = str(values[codes[invalid_rows[0]]])[:40]
        raise _make_error(
            f"event {invalid_rows[0] + 1:,} has {text!r}. Use 1 or TRUE for a pathological event, and 0 or FALSE "
            "for any other."
        )
    if len(labels) != len(sample):
        raise _make_error(f"it needs one label for each of the {len(sample):,} events, and has {len(labels):,}.")
    return labels


def _read_table(path: Path) -> pd.DataFrame:
    if path.suffix.lower() == ".npy":
        return pd.DataFrame(np.load(path))
    if path.suffix.lower() == ".parquet":
        return pd.read_parquet(path)
    text = decode_text(path.read_bytes())
    separator = _select_separator(text[:PROBE_CHARACTERS])
    table = pd.read_csv(io.BytesIO(text.encode()), sep=separator, header=None, dtype=str, keep_default_na=False)
    return table.iloc[:, 1:] if table.iat[0, 0] == "" else table  # R and pandas write row names without a header.


def _select_separator(text: str) -> str:
    """Return the separator after an unnamed column of row names, the only valid second column, or else a comma."""
    for separator in detect_separators(text):
        with suppress(csv.Error):
            match [fields for _, fields in islice(split_records(text, separator), 2)]:
                case [["", _], [_, _]]:
                    return separator
    return ","


def _make_error(message: str) -> InputError:
    return InputError("bad_cell_labels", message)
