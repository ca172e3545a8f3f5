"""Reads a panel's markers in instrument units: compensated, but neither transformed nor standardised."""

from collections.abc import Sequence

from cytoserve.data.arrays import Floats
from cytoserve.data.channels import match_markers
from cytoserve.data.events import Rows
from cytoserve.data.sample import Sample
from cytoserve.preprocessing.compensation import Compensator
from cytoserve.preprocessing.panel import Panel


class IntensityReader:
    """A reader of compensated intensities.

    Args:
        sample: A sample to which the panel's `Expression` has been applied, such as `PreparedSample.sample`.
        panel: The model's panel.
        markers: The indices in `panel.markers` of the markers to read.

    Attributes:
        channel_indices: The sample's channel index for each of the panel's markers and clean-up channels.
        spillover: The matrix that is applied, if any.
    """

    def __init__(self, sample: Sample, panel: Panel, markers: Sequence[int]) -> None:
        self.markers = list(markers)
        # As for the model, all channels of the panel determine whether a matrix is applied.
        self.channel_indices = match_markers([*panel.markers, *panel.cleanup.channels], sample.channels)
        self.spillover = panel.compensation.get_pending_matrix(sample, self.channel_indices)
        selected_markers = [panel.markers[index] for index in markers]
        self._compensator = Compensator(sample, selected_markers, panel.compensation, self.channel_indices)

    def read_rows(self, rows: Rows) -> Floats:
        """Return a new float32 array of shape [markers, rows]."""
        linear: Floats = self._compensator.compensate(self._compensator.read_measured(rows))
        return linear
