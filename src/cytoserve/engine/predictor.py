"""The prediction interface of a trained model."""

from collections.abc import Mapping, Sequence

import numpy as np

from cytoserve.data.case import Case, CaseSample
from cytoserve.data.channels import AliasAssignments, parse_aliases
from cytoserve.data.io.reading import Source, read_sample
from cytoserve.engine.attribution import attribute_logit
from cytoserve.engine.backends.devices import choose_device, create_backends
from cytoserve.engine.backends.protocol import Backend
from cytoserve.engine.burdens import measure_burdens
from cytoserve.engine.decision import decide_label
from cytoserve.engine.diagnostic import DiagnosticFitter
from cytoserve.engine.importance import compute_importances
from cytoserve.engine.result import ModelIdentity, Prediction, Result, SampleResult
from cytoserve.engine.scoring import CaseScorer
from cytoserve.engine.slots import list_missing_visits
from cytoserve.engine.threads import limit_blas_threads
from cytoserve.engine.uncertainty import compute_cell_variances, compute_probability_intervals, require_variance
from cytoserve.errors import InputError
from cytoserve.models.card import ModelCard, TrainedModel

type Sources = Source | Sequence[Source] | Mapping[str, Source]


class Predictor(CaseScorer):
    """A trained model that is loaded on a device. It is thread-safe.

    Attributes:
        card: The model's metadata: variant, settings, classes, panels, limits and metrics.
        identity: The registered `name` and `version`, which are None for an unregistered model, and the `variant`.
        validated_lod: The limit of detection from the registered version's last validation, or None. Reports show it.
    """

    def __init__(
        self,
        card: ModelCard,
        backends: Sequence[Backend],
        name: str | None = None,
        version: int | None = None,
        healthy_cells: Sequence[bytes | None] = (),
    ) -> None:
        super().__init__(card, backends)
        self.card = card
        self.identity = ModelIdentity(name, version, card.variant)
        self.validated_lod: float | None = None
        self._diagnostic_fitter = DiagnosticFitter(card, self, healthy_cells)

    @classmethod
    def from_model(
        cls, model: TrainedModel, device: str | None = None, name: str | None = None, version: int | None = None
    ) -> Predictor:
        """Load `model` on `device`, which defaults to `CYTOSERVE_DEVICE`."""
        healthy_cells = [weights.healthy_cells for weights in model.weights]
        return cls(model.card, create_backends(model, choose_device(device)), name, version, healthy_cells)

    def predict(
        self,
        source: Sources,
        *,
        case: str | None = None,
        covariates: Mapping[str, object] | None = None,
        diagnostic: Sources | None = None,
        compensated: bool = False,
        alias: AliasAssignments | None = None,
        sha256: bool = False,
        variance: bool = False,
    ) -> Result:
        """Predict one case.

        Args:
            source: One sample, as a path, a file's bytes, a pandas DataFrame, an Arrow table or an AnnData. For
                several samples, either a list, whose tubes are identified by their markers, or a mapping from `TUBE`,
                `TUBE@VISIT` or `@VISIT`.
            case: An id that is copied to the result.
            covariates: A value for each of the model's covariates.
            diagnostic: The patient's own ungated sample from diagnosis, in the same forms as `source`. A model with
                limits then also measures the burden of the leukaemia in that sample.
            compensated: Whether the values are compensated already, whatever matrix the files have.
            alias: The files' spellings of the model's markers, such as `{"PD-1": "CD279"}`.
            sha256: Whether to report each sample's hash.
            variance: Whether to compute the variance of each cell's score, for a model that has one.

        Returns:
            The prediction, burden, marker importances, cell scores and quality flags.

        Raises:
            CytoserveError: If a sample cannot be read, or does not match the model.
        """
        samples = _read_sources(source, "the sample", compensated)
        diagnostic_samples = (
            [] if diagnostic is None else _read_sources(diagnostic, "the diagnostic sample", compensated)
        )
        aliased_case = Case(samples, case, covariates or {}, diagnostic_samples).add_aliases(parse_aliases(alias))
        return self.predict_case(aliased_case, sha256, variance)

    @limit_blas_threads()
    def predict_case(self, case: Case, sha256: bool = False, variance: bool = False) -> Result:
        """Predict a case whose samples are read already. See `predict`."""
        card = self.card
        if variance:
            require_variance(card)
        diagnostics = self._diagnostic_fitter.fit_references(case.diagnostic)
        classifiers = {
            index: item.reference.classifier for index, item in diagnostics.items() if item and item.reference
        }
        scored_case = self.score_case(case, classifiers)
        burdens = measure_burdens(card, scored_case.samples, diagnostics)
        decision = decide_label(card, scored_case.logits, burdens, scored_case.samples)
        cell_scores = attribute_logit(card, card.calibration, scored_case, decision.class_index)
        sample_results = []
        for slot, sample in scored_case.samples.items():
            tube, case_sample = card.tubes[slot.tube], scored_case.inputs[slot]
            diagnostic = diagnostics.get(slot.tube)
            sample_results.append(
                SampleResult(
                    tube=tube.name,
                    visit=card.visits[slot.visit] if card.visits else case_sample.visit,
                    sha256=case_sample.sample.sha256 if sha256 else None,
                    events=len(case_sample.sample),
                    scored=sample.scored_count,
                    cleanup=sample.remaining,
                    burden=decision.tube_burdens.get(slot.tube),
                    shifts=dict(zip(tube.explained_names, sample.quality.shifts.tolist(), strict=True)),
                    novel_fraction=sample.quality.novel_fraction,
                    cell_scores=burdens.diagnostic_scores.get(slot.tube, cell_scores.scores[slot]),
                    source=case_sample.sample.name,
                    cell_variances=compute_cell_variances(self.tube_scorers[slot.tube], sample) if variance else None,
                    diagnostic_sha256=diagnostic.sample.sha256 if diagnostic else None,
                    diagnostic_phenotype=diagnostic.reference.phenotype
                    if diagnostic and diagnostic.reference
                    else None,
                )
            )
        intervals = compute_probability_intervals(self, card.calibration, scored_case)
        return Result(
            case=case.id,
            model=self.identity,
            prediction=Prediction(decision.label, decision.probabilities, card.calibration.is_fitted, intervals),
            burden=decision.burden,
            marker_importances=compute_importances(self, card.calibration, scored_case, decision.class_index),
            samples=sample_results,
            flags=decision.flags,
            details=cell_scores.details,
            missing_visits=list_missing_visits(card, scored_case.samples),
        )


def _read_sources(sources: Sources, default_name: str, compensated: bool) -> list[CaseSample]:
    if isinstance(sources, Mapping):
        labelled_sources = [(str(label), source) for label, source in sources.items()]
    else:
        labelled_sources = [("", source) for source in (sources if isinstance(sources, list | tuple) else [sources])]
    for label, source in labelled_sources:
        if isinstance(source, np.ndarray):
            raise InputError(
                "bad_table",
                f"{label or default_name}: an array has no column names. "
                "Pass `pandas.DataFrame(array, columns=channel_names)`.",
            )
    return [
        CaseSample.from_label(read_sample(source, label or default_name, compensated=compensated), label)
        for label, source in labelled_sources
    ]
