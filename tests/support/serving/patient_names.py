"""Test data with a patient's name in every field where a laboratory might record one."""

import io

import flowio
import numpy as np

from tests.support import cohorts

PATIENT_NAME = "Quillfeather"


def contains_patient_name(content):
    """Return True if the bytes `content` contain the patient's name, ignoring case."""
    return PATIENT_NAME.lower().encode() in content.lower()


def build_identifiable_fcs(events, channels):
    """Return an FCS file of `events`, [cells, channels], whose keywords contain the patient's name."""
    buffer = io.BytesIO()
    keywords = {"src": PATIENT_NAME, "fil": f"{PATIENT_NAME}.fcs", "smno": PATIENT_NAME, "patient name": PATIENT_NAME}
    detectors = [channel.detector for channel in channels]
    markers = [channel.marker or "" for channel in channels]
    flowio.create_fcs(buffer, events.ravel().tolist(), detectors, markers, keywords)
    assert contains_patient_name(buffer.getvalue())
    return buffer.getvalue()


def write_identifiable_cohort(directory):
    """Write 8 FCS files and manifest.csv, and return the FCS paths. Those at odd indices are labelled `disease`."""
    rng = np.random.default_rng(0)
    rows = [["file", "subject", "case", "label", "note"]]
    (directory / PATIENT_NAME).mkdir()
    for index in range(8):
        has_disease = index % 2 == 1
        relative_path = f"{PATIENT_NAME}/{PATIENT_NAME} {index}.fcs"
        events = cohorts.simulate_cells(rng, 1000, 0.2 if has_disease else 0.0)
        (directory / relative_path).write_bytes(build_identifiable_fcs(events, cohorts.make_channels()))
        rows.append(
            [
                relative_path,
                f"{PATIENT_NAME}{index}",
                f"{PATIENT_NAME}-{index}",
                "disease" if has_disease else "healthy",
                PATIENT_NAME,
            ]
        )
    cohorts.write_table(directory / "manifest.csv", rows)
    return [directory / row[0] for row in rows[1:]]
