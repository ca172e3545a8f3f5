"""Reports how the channels of a cohort's files differ."""

from dataclasses import dataclass

from cytoserve.data.channel_names import make_name_key
from cytoserve.data.sample import Sample
from cytoserve.training.cohort.loading import CohortValidation
from cytoserve.training.cohort.panel_planning import group_by_panel


@dataclass(frozen=True)
class PanelDifference:
    """A group of files with equal channels that differ from the most frequent panel of their tube.

    Attributes:
        tube: The tube's name.
        files: The file names.
        lacking: The channels of the most frequent panel that the files do not have.
        extra: The files' channels that the most frequent panel does not have.
    """

    tube: str | None
    files: list[str]
    lacking: list[str]
    extra: list[str]


def find_panel_differences(validation: CohortValidation) -> list[PanelDifference]:
    """Compare the readable samples of each tube with its most frequent panel."""
    row_by_sample = {validation.samples[row.line]: row for row in validation.rows if row.line in validation.samples}
    differences = []
    for tube in dict.fromkeys(row.tube for row in row_by_sample.values()):
        tube_samples = [sample for sample, row in row_by_sample.items() if row.tube == tube]
        (reference, *_), *other_groups = group_by_panel(tube_samples)
        differences += [
            PanelDifference(
                tube=tube,
                files=[row_by_sample[sample].file.name for sample in group],
                lacking=_subtract_channels(reference, group[0]),
                extra=_subtract_channels(group[0], reference),
            )
            for group in other_groups
        ]
    return differences


def _subtract_channels(sample: Sample, other_sample: Sample) -> list[str]:
    other_keys = {make_name_key(channel.name) for channel in other_sample.channels}
    return sorted({channel.name for channel in sample.channels if make_name_key(channel.name) not in other_keys})
