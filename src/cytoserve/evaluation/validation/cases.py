"""Predicts the labelled cases of an independent manifest."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from cytoserve.data.arrays import Floats, Integers
from cytoserve.data.case import Case
from cytoserve.data.manifest.cases import RowGroup, group_cases, read_case
from cytoserve.data.manifest.reading import MANIFEST_ERROR_HEADING, Manifest
from cytoserve.data.manifest.values import make_text_key
from cytoserve.engine.predictor import Predictor
from cytoserve.engine.result import Prediction
from cytoserve.errors import InputError, prefix_errors, raise_if_errors
from cytoserve.models.card import ModelCard
from cytoserve.postprocessing.burden.error_model import THRESHOLDS
from cytoserve.postprocessing.burden.estimation import Burden
from cytoserve.training.out_of_fold import Predictions


@dataclass(frozen=True)
class ScoreHistogram:
    """A sample's cell scores, binned at `THRESHOLDS`, from which any response curve can be computed.

    Attributes:
        fractions: The fraction of the cells in each bin.
        means: The mean score in each bin.
        cell_count: The number of scored cells.
    """

    fractions: Floats
    means: Floats
    cell_count: int

    @classmethod
    def from_scores(cls, scores: Floats) -> ScoreHistogram:
        """Bin the `scores` that are not NaN."""
        scores = scores[~np.isnan(scores)]
        bins = np.searchsorted(THRESHOLDS, scores)
        counts, sums = (np.bincount(bins, weights, len(THRESHOLDS) + 1) for weights in (None, scores))
        return cls(counts / len(scores), sums / np.maximum(counts, 1), len(scores))


@dataclass(frozen=True)
class EvaluatedCase:
    """A labelled case and the model's result for it.

    Attributes:
        subject: The subject index.
        label: The true class index.
        true_burden: The manifest's burden, if there is one.
        prediction: The model's label and probabilities.
        burden: The model's burden.
        is_flagged: Whether the result has a quality flag.
        histogram: The cohort model's cell scores of the tube that gives the burden.
        cohort_burden: The burden without the case's diagnostic sample.
        row_number: The line number of the case's first row, which identifies it without naming a subject or a file.
    """

    subject: int
    label: int
    true_burden: float | None
    prediction: Prediction
    burden: Burden | None
    is_flagged: bool
    histogram: ScoreHistogram | None
    cohort_burden: Burden | None = None
    row_number: int = 0


def evaluate_manifest(predictor: Predictor, manifest: Manifest) -> list[EvaluatedCase]:
    """Predict every case of `manifest`.

    Raises:
        InputError: `training_files` if the model was trained on any sample, `bad_manifest` with all other errors of
            the rows, or `one_class` if a class has no case.
    """
    card = predictor.card
    groups = group_cases(manifest.rows, bool(card.visits))
    subjects = sorted({row.subject for row in manifest.rows})
    training_hashes, seen_hashes = set(card.training.sample_hashes), set[str]()
    errors = [*manifest.column_errors, *(message for group in groups for message in group.error_messages)]
    cases, training_rows = [], []
    for group in [] if errors else groups:
        try:
            case = read_case(group, manifest.read_sample)
            locations = {
                case_sample.sample.events_sha256: row.location
                for case_sample, row in zip(case.samples, group.rows, strict=True)
            }
            training_rows += [location for digest, location in locations.items() if digest in training_hashes]
            if seen_hashes & locations.keys():
                raise InputError("bad_manifest", "an earlier row has the same content. List each file once.")
            seen_hashes |= locations.keys()
            if not training_rows:
                cases.append(_evaluate_case(predictor, group, case, subjects.index(group.rows[0].subject)))
        except InputError as error:
            errors.append(f"{group.rows[0].location}: {error.message}")
    with prefix_errors(manifest.name):
        heading = "the model was trained on these files, so they cannot evaluate it. Use other files:"
        raise_if_errors("training_files", heading, training_rows)
        raise_if_errors("bad_manifest", MANIFEST_ERROR_HEADING, errors)
        labels = {case.label for case in cases}
        if missing_classes := [name for label, name in enumerate(card.classes) if label not in labels]:
            raise InputError(
                "one_class", f"it has no case labelled {', '.join(missing_classes)}. Add cases of every class."
            )
    return cases


def to_predictions(cases: Sequence[EvaluatedCase], classes: Sequence[str]) -> Predictions:
    """Return the cases' predictions in the order of `classes`, with burdens if every case has both kinds."""
    model_classes = list(cases[0].prediction.probabilities)
    labels: Integers = np.array([classes.index(model_classes[case.label]) for case in cases])
    subjects = np.array([case.subject for case in cases])
    probabilities = np.array([[[case.prediction.probabilities[name] for name in classes] for case in cases]])
    pairs = [(case.burden.fraction, case.true_burden) for case in cases if case.burden and case.true_burden is not None]
    calls = np.array(
        [classes.index(case.prediction.label) if case.prediction.label in classes else -1 for case in cases]
    )
    if len(pairs) < len(cases):
        return Predictions(labels, subjects, probabilities, probabilities, calls=calls)
    burdens, true_burdens = np.transpose(pairs)
    return Predictions(labels, subjects, probabilities, probabilities, burdens[None], true_burdens, calls)


def _evaluate_case(predictor: Predictor, group: RowGroup, case: Case, subject: int) -> EvaluatedCase:
    card, result = predictor.card, predictor.predict_case(case)
    label = _find_class_index(card, str(group.rows[0].label))
    # The limits and the dilution series are the cohort model's, so a patient's classifier must not affect them.
    cohort_result = predictor.predict_case(replace(case, diagnostic=())) if case.diagnostic else result
    true_burden, histogram = None, None
    if card.burden_tube is not None:
        if label == 0 and any(row.burden for row in group.rows):
            raise InputError("bad_manifest", f"a case labelled {card.classes[0]} cannot have a burden above zero.")
        sample = cohort_result.samples[card.burden_tube]
        rows = {case_sample.sample.name: row for row, case_sample in zip(group.rows, case.samples, strict=True)}
        true_burden = rows[sample.source].burden if label else 0.0
        histogram = ScoreHistogram.from_scores(sample.cell_scores)
    return EvaluatedCase(
        subject=subject,
        label=label,
        true_burden=true_burden,
        prediction=result.prediction,
        burden=result.burden,
        is_flagged=result.review,
        histogram=histogram,
        cohort_burden=cohort_result.burden,
        row_number=group.rows[0].line,
    )


def _find_class_index(card: ModelCard, label: str) -> int:
    keys = [make_text_key(name) for name in card.classes]
    if make_text_key(label) in keys:
        return keys.index(make_text_key(label))
    if keys[0] == f"not {keys[-1]}":
        return 0
    raise InputError("bad_manifest", f"the label {label} is not among the model's classes: {', '.join(card.classes)}.")
