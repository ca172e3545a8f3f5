"""Samples joined with their cell scores, which are the input of case reports and exports."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePath

import numpy as np
from numpy.typing import NDArray

from cytoserve.data.arrays import Mask
from cytoserve.data.case import Case
from cytoserve.data.sample import Sample
from cytoserve.engine.result import Result, SampleResult
from cytoserve.engine.slots import assign_diagnostic_tubes, assign_slots
from cytoserve.engine.threads import map_in_threads
from cytoserve.models.card import ModelCard, Tube
from cytoserve.parallel import get_thread_count
from cytoserve.postprocessing.surrogate_gates.gates import Population
from cytoserve.preprocessing.intensities import IntensityReader

VALUES_PER_BLOCK = 1 << 19


@dataclass(frozen=True, eq=False)
class ReportSample:
    """A sample and its result.

    Attributes:
        tube: The model's tube that scored the sample.
        sample: The unprocessed input. If it has several matrices, the one that the model reads is selected.
        result: The sample's part of the case's result.
        diagnostic_name: The file name of this tube's diagnostic sample, if the case has one.
    """

    tube: Tube
    sample: Sample
    result: SampleResult
    diagnostic_name: str | None = None

    @property
    def name(self) -> str:
        """The sample's file name, without its directory."""
        return PurePath(self.sample.name).name

    @property
    def threshold(self) -> float:
        """The score above which a cell is marked. If the burden is a count, it counts the marked cells."""
        burden = self.result.burden
        if burden is not None and burden.threshold is not None:
            return burden.threshold
        gating = self.tube.gating
        return gating.threshold / self.result.scored if gating.per_cell else gating.threshold

    @cached_property
    def scored_mask(self) -> Mask:
        """[events], True for the events that passed clean-up and have a score."""
        return ~np.isnan(self.result.cell_scores)

    @cached_property
    def marked_mask(self) -> Mask:
        """[events], True where the score exceeds `threshold`."""
        return self.result.cell_scores > self.threshold

    @property
    def populations(self) -> list[Population]:
        """The populations of the tube's surrogate gates."""
        return self.tube.gating.populations

    @cached_property
    def population_numbers(self) -> NDArray[np.uint8]:
        """[events], the 1-based index into `populations`, or 0 for an event that is in none or has no score."""
        population_numbers = np.zeros(len(self.sample), np.uint8)
        if not self.populations:
            return population_numbers
        intensities = self.get_intensities(self.tube.gating.markers)

        def gate_block(rows: slice) -> None:
            values_by_marker = dict(zip(intensities.markers, intensities.read_rows(rows), strict=True))
            for number, population in enumerate(self.populations, 1):
                population_numbers[rows][population.contains(values_by_marker) & self.scored_mask[rows]] = number

        self.map_blocks(gate_block)
        return population_numbers

    def get_intensities(self, marker_indices: Sequence[int]) -> IntensityReader:
        """Return a reader of the compensated, untransformed values of the panel markers at `marker_indices`."""
        return IntensityReader(self._normalised_sample, self.tube.panel, marker_indices)

    def map_blocks[T](self, function: Callable[[slice], T]) -> list[T]:
        """Call `function` on consecutive row slices of about `VALUES_PER_BLOCK` values, in parallel threads."""
        rows_per_block = max(1024, VALUES_PER_BLOCK // len(self.sample.channels))
        blocks = [slice(start, start + rows_per_block) for start in range(0, len(self.sample), rows_per_block)]
        return map_in_threads(function, blocks, get_thread_count())

    @cached_property
    def _normalised_sample(self) -> Sample:
        return self.tube.panel.expression.normalise_counts(self.sample)


def build_report_samples(card: ModelCard, case: Case, result: Result) -> list[ReportSample]:
    """Join each sample of `case` with its tube and its result, in the order of `result.samples`."""
    diagnostic_names = {
        tube_index: PurePath(sample.name).name
        for tube_index, sample in assign_diagnostic_tubes(card, case.diagnostic).items()
    }
    report_samples = []
    for (slot, case_sample), sample_result in zip(assign_slots(card, case).items(), result.samples, strict=True):
        tube = card.tubes[slot.tube]
        sample = tube.panel.expression.select_matrix(case_sample.sample)
        report_samples.append(ReportSample(tube, sample, sample_result, diagnostic_names.get(slot.tube)))
    return report_samples
