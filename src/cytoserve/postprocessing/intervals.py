"""The Student prediction interval that the burden limits and the quality ranges share."""

import numpy as np

from cytoserve.data.arrays import Floats


def compute_prediction_half_width(
    sum_of_squares: Floats | float,
    subject_count: int,
    prior_deviation: Floats | float,
    prior_subject_count: int,
    tail_probability: float,
) -> Floats:
    """Return the half width of a prediction interval for a new subject's value.

    The variance is shrunk towards a prior, so that a few subjects who agree by chance do not give a narrow interval:

        df = n - 1 + k,    s^2 = (sum_of_squares + k * prior_deviation^2) / df
        half width = t(1 - tail_probability, df) * s * sqrt(1 + 1 / n)

    Args:
        sum_of_squares: The subjects' squared deviations from their mean, summed. An array yields several intervals.
        subject_count: n, the number of subjects observed.
        prior_deviation: The standard deviation assumed before any subject is observed.
        prior_subject_count: k, the weight of the prior, in subjects.
        tail_probability: The probability that a new value lies beyond one end of the interval.
    """
    from scipy.special import stdtrit  # A prediction needs it only for a diagnostic sample.

    degrees_of_freedom = subject_count - 1 + prior_subject_count
    variance = (sum_of_squares + prior_subject_count * np.square(prior_deviation)) / degrees_of_freedom
    half_width: Floats = -stdtrit(degrees_of_freedom, tail_probability) * np.sqrt(variance * (1 + 1 / subject_count))
    return half_width
