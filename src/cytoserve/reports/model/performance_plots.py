"""Plots of cross-validated performance."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from sklearn.calibration import calibration_curve
from sklearn.metrics import roc_curve

from cytoserve.data.arrays import Floats, Integers


def plot_roc(classes: Sequence[str], labels: Integers, scores: Floats) -> Figure:
    """Plot one one-vs-rest ROC curve for each class and repeat.

    Args:
        classes: The class names. Of two classes, only the second is plotted.
        labels: [cases], the true class indices.
        scores: [repeats, cases, classes], held-out scores that rank the cases.
    """
    figure, axes = _create_unit_square("ROC of held-out cases", "1 - specificity", "Sensitivity")
    for class_index, legend_label in _iterate_plotted_classes(classes):
        for repeat, repeat_scores in enumerate(scores):
            false_positive_rates, true_positive_rates, _ = roc_curve(
                labels == class_index, repeat_scores[:, class_index]
            )
            axes.plot(
                false_positive_rates,
                true_positive_rates,
                color=f"C{class_index}",
                alpha=0.8,
                label=None if repeat else legend_label,
            )
    axes.legend(loc="lower right")
    return figure


def plot_calibration(classes: Sequence[str], labels: Integers, probabilities: Floats) -> Figure:
    """Plot the reliability curve of each class in 2 to 10 quantile bins, pooled over the repeats.

    Args:
        classes: The class names. Of two classes, only the second is plotted.
        labels: [cases], the true class indices.
        probabilities: [repeats, cases, classes], held-out probabilities.
    """
    figure, axes = _create_unit_square("Calibration of held-out cases", "Predicted probability", "Observed fraction")
    bin_count = int(np.clip(len(labels) // 8, 2, 10))
    for class_index, legend_label in _iterate_plotted_classes(classes):
        is_positive = np.tile(labels == class_index, len(probabilities))
        class_probabilities = probabilities[..., class_index].ravel()
        observed_fractions, mean_probabilities = calibration_curve(
            is_positive, class_probabilities, n_bins=bin_count, strategy="quantile"
        )
        axes.plot(mean_probabilities, observed_fractions, "o-", color=f"C{class_index}", label=legend_label)
        axes.plot(class_probabilities, is_positive, "|", color=f"C{class_index}", alpha=0.5)
    axes.legend(loc="center right")
    return figure


def plot_burdens(true_burdens: Floats, predicted_burdens: Floats) -> Figure:
    """Plot `predicted_burdens`, [repeats, cases], against `true_burdens`, [cases], on symmetric log axes."""
    figure, axes = _create_unit_square("Burden of held-out cases", "Burden in the manifest", "Predicted burden")
    axes.plot(np.tile(true_burdens, len(predicted_burdens)), predicted_burdens.ravel(), "o", alpha=0.6)
    axes.set_xscale("symlog", linthresh=1e-4)
    axes.set_yscale("symlog", linthresh=1e-4)
    axes.set(xlim=(-2e-5, 1.2), ylim=(-2e-5, 1.2))
    return figure


def plot_comparison(metrics_by_variant: Mapping[str, Mapping[str, float]]) -> Figure:
    """Plot `auc` and the interval from `auc_low` to `auc_high` for each variant, with the first at the top."""
    variant_count = len(metrics_by_variant)
    figure = Figure(figsize=(6, 1.2 + 0.35 * variant_count), dpi=130, layout="constrained")
    axes = figure.add_subplot(
        xlabel="Held-out AUC, with its 95% interval", xlim=(0, 1.02), ylim=(variant_count - 0.5, -0.5)
    )
    aucs = [metrics["auc"] for metrics in metrics_by_variant.values()]
    lower_limits = [metrics["auc_low"] for metrics in metrics_by_variant.values()]
    upper_limits = [metrics["auc_high"] for metrics in metrics_by_variant.values()]
    axes.axvline(0.5, linestyle=":", color="grey")
    axes.hlines(range(variant_count), lower_limits, upper_limits)
    axes.plot(aucs, range(variant_count), "o")
    axes.set_yticks(range(variant_count), list(metrics_by_variant))
    return figure


def _iterate_plotted_classes(classes: Sequence[str]) -> Iterator[tuple[int, str]]:
    for class_index in [1] if len(classes) == 2 else range(len(classes)):
        # In matplotlib, `$` starts mathtext and a leading underscore hides the legend entry.
        yield class_index, " " + classes[class_index].replace("$", r"\$")


def _create_unit_square(title: str, x_label: str, y_label: str) -> tuple[Figure, Axes]:
    """Return a figure whose axes span 0 to 1, with a dotted identity line."""
    figure = Figure(figsize=(4.5, 4.5), dpi=130, layout="constrained")
    axes = figure.add_subplot(title=title, xlabel=x_label, ylabel=y_label, xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    axes.plot([0, 1], [0, 1], ":", color="grey")
    return figure, axes
