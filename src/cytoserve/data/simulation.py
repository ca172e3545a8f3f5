"""Simulated blood from healthy donors and from patients with chronic lymphocytic leukaemia (CLL)."""

import csv
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cytoserve.data.arrays import Floats, Mask
from cytoserve.data.io.fcs.writer import write_fcs
from cytoserve.data.sample import Channel, Spillover

STAINS = {
    "FITC-A": "CD81", "PE-A": "CD79b", "PerCP-Cy5-5-A": "CD22", "PE-Cy7-A": "CD19", "APC-A": "CD43",
    "APC-R700-A": "CD38", "APC-H7-A": "CD20", "V450-A": "CD3", "V500-A": "CD45", "BV605-A": "CD5",
}  # fmt: skip
CHANNELS = [
    Channel("FSC-A"),
    Channel("FSC-H"),
    Channel("SSC-A"),
    *map(Channel, STAINS, STAINS.values(), strict=False),
    Channel("Time"),
]
MAX_INTENSITY = 262_143

# Each population's fraction of healthy blood, then the median intensities of scatter and stains, in thousands.
POPULATIONS = {
    #                       FSC  SSC  CD81 CD79b CD22  CD19  CD43  CD38  CD20   CD3  CD45   CD5
    "granulocytes": (0.560, 130, 140,  0.3, 0.05, 0.05, 0.05, 20.0,  0.6, 0.05, 0.05,  5.0, 0.05),
    "monocytes":    (0.070, 135,  60,  4.0, 0.05, 0.10, 0.05, 14.0,  7.0, 0.05, 0.05, 14.0, 0.05),
    "T cells":      (0.230,  85,  18,  7.0, 0.03, 0.03, 0.03, 16.0,  1.0, 0.10, 18.0, 24.0, 16.0),
    "NK cells":     (0.045,  90,  24,  5.0, 0.03, 0.03, 0.03, 18.0,  5.0, 0.03, 0.03, 20.0, 0.05),
    "B cells":      (0.040,  82,  17,  8.0, 9.00, 7.00, 11.0,  0.2,  1.5, 22.0, 0.03, 20.0, 0.08),
    "CD5+ B cells": (0.004,  82,  17,  9.0, 11.0, 7.00, 11.0,  0.4,  5.0, 26.0, 0.03, 20.0, 2.00),
    "plasmablasts": (0.001, 115,  35,  9.0, 0.80, 0.60, 4.00, 12.0, 70.0, 0.30, 0.03, 11.0, 0.05),
    "debris":       (0.050,  25,  12,  0.1, 0.05, 0.05, 0.05,  0.3,  0.1, 0.05, 0.05,  0.3, 0.05),
    "CLL":          (0.000,  78,  16,  1.2, 0.70, 1.20, 8.00,  7.0,  0.5, 3.50, 0.03, 16.0, 7.00),
}  # fmt: skip


@dataclass(frozen=True)
class Specimen:
    """A simulated acquisition.

    Attributes:
        events: The uncompensated values of `CHANNELS`, as float32 [cells, channels].
        spillover: The matrix that mixed the stains.
        is_leukaemic: Whether each cell is a CLL cell.
    """

    events: Floats
    spillover: Spillover
    is_leukaemic: Mask

    def to_fcs(self) -> bytes:
        return write_fcs(self.events, CHANNELS, self.spillover)


def simulate_specimen(rng: np.random.Generator, cell_count: int, burden: float) -> Specimen:
    """Simulate `cell_count` events from a new donor, of which the fraction `burden` is leukaemic."""
    table = np.array(list(POPULATIONS.values()))
    is_stain = np.arange(table.shape[1] - 1) >= 2
    # Log-normal variation in the donor's population sizes and brightness, the day's staining, and the CLL clone.
    fractions = table[:-1, 0] * rng.lognormal(0, 0.3, len(table) - 1)
    medians = 1000 * table[:, 1:] * rng.lognormal(0, np.where(is_stain, 0.10, 0.03), table[:, 1:].shape)
    medians *= rng.lognormal(0, np.where(is_stain, 0.10, 0.03))
    medians[-1] *= rng.lognormal(0, np.where(is_stain, 0.2, 0.03))
    if rng.random() < 0.35:  # A CD38-positive clone.
        medians[-1, 2 + list(STAINS.values()).index("CD38")] *= 10

    is_leukaemic = rng.permutation(cell_count) < round(burden * cell_count)
    healthy_populations = rng.choice(len(fractions), cell_count, p=fractions / fractions.sum())
    populations = np.where(is_leukaemic, len(fractions), healthy_populations)
    log_deviations = np.where(is_stain, 0.35, 0.13).astype(np.float32)
    log_noise = log_deviations * rng.standard_normal((cell_count, len(log_deviations)), np.float32)
    intensities = medians.astype(np.float32)[populations] * np.exp(log_noise)

    spillover = _simulate_spillover(rng)
    measured_intensities = intensities[:, 2:] @ spillover.astype(np.float32)
    # Photon counting noise and electronic noise, which compensation cannot remove.
    measured_intensities += np.sqrt(3 * measured_intensities + 40**2) * rng.standard_normal(
        measured_intensities.shape, np.float32
    )

    forward_height = 0.8 * intensities[:, 0] * rng.normal(1, 0.03, cell_count)
    times = np.cumsum(rng.exponential(0.02, cell_count))
    events = np.column_stack(
        [intensities[:, 0], forward_height, intensities[:, 1], measured_intensities, times]
    ).astype(np.float32)
    return Specimen(np.minimum(events, MAX_INTENSITY), Spillover(list(STAINS), spillover.tolist()), is_leukaemic)


def _simulate_spillover(rng: np.random.Generator) -> Floats:
    """Return a matrix with 18% spillover into the next detector and 3% into the previous, decaying 4-fold per step."""
    offsets = np.subtract.outer(np.arange(len(STAINS)), np.arange(len(STAINS)))
    expected = np.where(offsets < 0, 0.18, 0.03) * 0.25 ** (np.abs(offsets) - 1.0)
    return np.where(offsets == 0, 1, (expected * rng.lognormal(0, 0.1, offsets.shape)).round(4))


def write_cohort(directory: Path, subject_count: int = 24, cell_count: int = 15_000, seed: int = 0) -> Path:
    """Write one FCS file per subject and a manifest, and return the manifest's path.

    Half of the subjects have CLL, with a log-uniform burden from 0.5% to 60%. `cell_count` is the mean per file.
    """
    rng = np.random.default_rng(seed)
    directory.mkdir(parents=True, exist_ok=True)
    rows: list[list[object]] = [["file", "subject", "label", "burden"]]
    for number in range(1, subject_count + 1):
        burden = np.exp(rng.uniform(np.log(0.005), np.log(0.6))) if number % 2 else 0.0
        specimen = simulate_specimen(rng, int(cell_count * rng.uniform(0.5, 1.5)), burden)
        subject = f"S{number:03}"
        (directory / f"{subject}.fcs").write_bytes(specimen.to_fcs())
        rows.append([f"{subject}.fcs", subject, "cll" if burden else "healthy", f"{specimen.is_leukaemic.mean():.6f}"])
    manifest_path = directory / "manifest.csv"
    with manifest_path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    return manifest_path
