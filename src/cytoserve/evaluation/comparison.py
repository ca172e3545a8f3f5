"""Paired comparisons of models on the same cases."""

from collections.abc import Sequence
from dataclasses import dataclass

from cytoserve.evaluation.metrics import compute_metrics, compute_paired_differences, get_ranking_key
from cytoserve.training.out_of_fold import Predictions


@dataclass(frozen=True)
class PairedComparison:
    """A challenger and an incumbent, evaluated on the same independent cases.

    Attributes:
        case_count: The number of cases.
        challenger: The challenger's metrics.
        incumbent: The incumbent's metrics.
        differences: The challenger's metrics minus the incumbent's, with paired intervals under `_low` and `_high`.
    """

    case_count: int
    challenger: dict[str, float]
    incumbent: dict[str, float]
    differences: dict[str, float]

    @classmethod
    def from_predictions(cls, challenger: Predictions, incumbent: Predictions) -> PairedComparison:
        """Compare two models' predictions for the same cases."""
        return cls(
            case_count=len(challenger.labels),
            challenger=compute_metrics(challenger, seed=0),
            incumbent=compute_metrics(incumbent, seed=0),
            differences=compute_paired_differences(challenger, incumbent, seed=0),
        )

    @property
    def worse_metrics(self) -> list[str]:
        """The metrics for which the paired interval of the difference is entirely against the challenger."""
        names = [name for name in ("auc", "recall", "specificity") if self.differences[f"{name}_high"] < 0]
        return [*names, "withheld"] if self.differences.get("withheld_low", 0) > 0 else names


def compare_with_best(
    predictions: Sequence[Predictions], metrics: Sequence[dict[str, float]], seed: int
) -> list[dict[str, float]]:
    """Return each model's metrics minus those of the best model, with paired intervals."""
    best_index = max(range(len(metrics)), key=lambda index: get_ranking_key(metrics[index]))
    return [compute_paired_differences(candidate, predictions[best_index], seed) for candidate in predictions]
