"""A reference computation of marker importances, by ablating markers in the input file."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from cytoserve.data.channels import match_markers
from cytoserve.data.events import RowEvents
from cytoserve.data.sample import Sample
from cytoserve.engine.predictor import Predictor


def measure_log_odds_decrease(predictor: Predictor, sample: Sample, marker_names: Collection[str]) -> float:
    """Return the decrease in the positive class's log odds when `marker_names` are set to their training means.

    `predictor` must be a binary model of one tube, and `sample` must not require compensation.
    """
    panel = predictor.card.tubes[0].panel
    events = np.array(sample.events.take(slice(None), range(len(sample.channels))).T)
    for marker_index, channel_index in enumerate(match_markers(panel.markers, sample.channels)):
        if panel.names[marker_index] in marker_names:
            # Invert the transform at the training mean by interpolation.
            raw_values = np.linspace(
                events[:, channel_index].min(), events[:, channel_index].max(), 10_000, dtype=np.float64
            )
            transformed_values = panel.transforms[marker_index](raw_values)
            events[:, channel_index] = np.interp(panel.means[marker_index], transformed_values, raw_values)
    ablated_sample = replace(sample, events=RowEvents(events))
    return _predict_log_odds(predictor, sample) - _predict_log_odds(predictor, ablated_sample)


def _predict_log_odds(predictor: Predictor, sample: Sample) -> float:
    negative_probability, positive_probability = predictor.predict(sample).prediction.probabilities.values()
    return float(np.log(positive_probability / negative_probability))
