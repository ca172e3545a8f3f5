"""The statistical design: the correlation of abundance with label, its null distribution, and inner folds."""

import numpy as np
from scipy.special import stdtrit

from cytoserve.data.arrays import Floats, Integers
from cytoserve.models.subjects import Split, permute_labels, split_by_subject

MIN_DEVIATION = 1e-6


class Design:
    """The units, blocks and contrasts of a cohort.

    A unit is the mean of one subject's cases with one label, so that repeated samples count once. A subject with
    several labels is a separate block, and all other subjects form one block. Units are centred and permuted within
    blocks. For two conditions in the same subjects, this is the paired t-test with sign flips.

    Attributes:
        labels: [cases] of class indices.
        subjects: [cases] of subject indices.
        contrasts: The classes that are each compared with the rest. Of two classes, only the last.
        paired_subject_count: The number of subjects with several labels.
        degrees_of_freedom: units - blocks - 1.
        targets: [units, contrasts], the class indicators, centred within blocks and scaled to unit norm.
    """

    def __init__(self, labels: Integers, subjects: Integers, class_count: int) -> None:
        self.labels = labels
        self.subjects = subjects
        self.class_count = class_count
        self.contrasts = np.arange(1 if class_count == 2 else 0, class_count)
        units, case_units = np.unique(np.stack([subjects, labels]), axis=1, return_inverse=True)
        self._unit_subjects, self._unit_labels = units
        is_paired = np.bincount(self._unit_subjects)[self._unit_subjects] > 1
        self.paired_subject_count = len(set(self._unit_subjects[is_paired]))
        blocks = np.where(is_paired, self._unit_subjects, -1)
        self.degrees_of_freedom = len(blocks) - len(set(blocks)) - 1
        self._centring_matrix = np.eye(len(blocks)) - _build_averaging_matrix(blocks, blocks)
        unit_averaging = _build_averaging_matrix(case_units, np.arange(len(blocks)))
        self._cases_to_units = (unit_averaging @ self._centring_matrix).astype(np.float32)
        self.targets = self._build_targets(self._unit_labels)

    def select_cases(self, cases: Integers) -> Design:
        """Return the design of the cases with these indices."""
        return Design(self.labels[cases], self.subjects[cases], self.class_count)

    def normalise_abundances(self, abundances: Floats) -> Floats:
        """Map [phenotypes, cases] to [phenotypes, units], centred within blocks and scaled to unit norm."""
        return _normalise_rows(abundances @ self._cases_to_units)

    def compute_correlations(self, abundances: Floats) -> Floats:
        """Map [phenotypes, cases] to Pearson's r with each contrast, [phenotypes, contrasts]."""
        correlations: Floats = self.normalise_abundances(abundances) @ self.targets
        return correlations

    def compute_subject_means(self, values: Floats, label: int) -> tuple[Floats, Floats]:
        """Average `values`, [cases], by subject, over the cases with `label` and over the others. NaN means no case."""
        with np.errstate(invalid="ignore"):
            class_means, other_means = (
                np.bincount(self.subjects, values * case_mask) / np.bincount(self.subjects, case_mask)
                for case_mask in (self.labels == label, self.labels != label)
            )
        return class_means, other_means

    def permute_targets(self, rng: np.random.Generator) -> Floats:
        """Return `targets` for one random permutation of the labels within blocks."""
        return self._build_targets(permute_labels(self._unit_labels, self._unit_subjects, rng))

    def compute_fdr_cutoff(self, strengths: Floats, fdr: float) -> float:
        """Return the minimum |r| that passes the Benjamini-Hochberg procedure at rate `fdr`, or infinity.

        No p-value is computed. For the m values of |r| in `strengths`, iterate from k = m to a fixed point:

            t = StudentT(df).isf(fdr · k / 2m),      cutoff = t / sqrt(df + t²),      k = #{|r| ≥ cutoff}
        """
        sorted_strengths = np.sort(strengths, axis=None)
        passing_count = test_count = strengths.size
        while passing_count and self.degrees_of_freedom > 0:
            t = -stdtrit(self.degrees_of_freedom, fdr * passing_count / test_count / 2)
            cutoff = sorted_strengths.dtype.type(t / np.sqrt(self.degrees_of_freedom + t * t))
            previous_count = passing_count
            passing_count = test_count - int(np.searchsorted(sorted_strengths, cutoff))
            if passing_count == previous_count:
                return float(cutoff)
        return np.inf

    def split_folds(self, max_folds: int, seed: int) -> list[Split]:
        """Split the cases by subject. The result is empty if a class has fewer than two subjects."""
        has_every_class = len(set(self.labels)) == self.class_count
        return split_by_subject(self.labels, self.subjects, max_folds, seed) if has_every_class else []

    def _build_targets(self, unit_labels: Integers) -> Floats:
        return _normalise_rows((unit_labels == self.contrasts[:, None]) @ self._centring_matrix).T.astype(np.float32)


def _build_averaging_matrix(item_groups: Integers, output_groups: Integers) -> Floats:
    """Return the [items, outputs] matrix that maps item values to the mean of each of `output_groups`."""
    membership = item_groups[:, None] == output_groups
    matrix: Floats = membership / membership.sum(axis=0)
    return matrix


def _normalise_rows(rows: Floats) -> Floats:
    """Scale `rows` to unit norm. A row whose norm is only rounding error becomes 0, so its correlations are 0."""
    norms = np.sqrt(np.einsum("ij,ij->i", rows, rows))
    normalised_rows: Floats = rows / np.where(norms > MIN_DEVIATION, norms, np.inf)[:, None]
    return normalised_rows
