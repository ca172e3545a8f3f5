"""Selects the default transform from a cohort's values."""

from collections.abc import Sequence

import numpy as np

from cytoserve.data.arrays import Floats
from cytoserve.data.channel_names import is_mass_detector
from cytoserve.data.channels import Marker
from cytoserve.preprocessing.expression import Expression
from cytoserve.preprocessing.expression_scale import MAX_LOGARITHMIC_VALUE
from cytoserve.preprocessing.transforms import Transform


def select_default_transform(
    markers: Sequence[Marker], linear: Floats, expression: Expression, flow_transform: Transform
) -> Transform:
    """Return the transform for the type of data, or the identity if the values are already transformed.

    Args:
        markers: The stained markers.
        linear: Their pooled, compensated training values, [markers, cells].
        expression: The panel's matrix and count normalisation.
        flow_transform: The result for raw data from a digital flow cytometer.
    """
    if expression.is_embedding:
        return Transform()
    if expression.counts is not None:
        is_linear = expression.counts or (linear.min() >= 0 and linear.max() > MAX_LOGARITHMIC_VALUE)
        return Transform("log1p") if is_linear else Transform()
    minima, medians, upper_percentiles, maxima = np.quantile(linear, [0, 0.5, 0.99, 1], axis=1)
    # Use the upper quartile of the maxima, because a transformed export can leave a few channels linear.
    if np.quantile(maxima, 0.75) < MAX_LOGARITHMIC_VALUE and not np.array_equal(linear, np.round(linear)):
        return Transform()
    # In mass cytometry, about half of a dim marker's values are within one ion count of zero.
    if any(is_mass_detector(marker.detector) for marker in markers) or np.mean(np.abs(linear) <= 1) > 0.25:
        return Transform("arcsinh", 5)
    is_non_negative = minima.min() >= 0
    # A display scale of 1,024 or 4,096 channels is already logarithmic, so its values are not concentrated near zero.
    if is_non_negative and maxima.max() <= 4096 and np.median(medians / np.maximum(upper_percentiles, 1)) > 0.2:
        return Transform()
    # Analogue cytometers span 1 to 10,000, where a cofactor of 150 would compress two of the four decades.
    return Transform("arcsinh", 5) if is_non_negative and maxima.max() <= 10_001 else flow_transform
