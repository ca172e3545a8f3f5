"""Records finished trainings in MLflow. File names and subject names are never sent."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

import mlflow

from cytoserve.registry.client import Registry, convert_registry_errors
from cytoserve.registry.location import get_artifact_location
from cytoserve.registry.promotion import get_alias_version
from cytoserve.registry.publishing import publish_model
from cytoserve.registry.references import CHAMPION
from cytoserve.reports.model.page import render_model_report
from cytoserve.reports.model.performance_plots import plot_burdens, plot_calibration, plot_comparison, plot_roc
from cytoserve.training.cohort.options import TrainingOptions
from cytoserve.workflows.reporter import Reporter
from cytoserve.workflows.results import ComparisonResult, TrainingResult

DEFAULT_EXPERIMENT = "cytoserve"
EXPERIMENT_TAGS = {"mlflow.experimentKind": "custom_model_development"}
"""Without this tag, the UI opens the experiment on its pages for language models."""
TRACKING_URI_VARIABLE = "MLFLOW_TRACKING_URI"


def open_experiment(registry: Registry) -> str | None:
    """Return the experiment's id, creating it if necessary, or None if `mlflow run` has selected one."""
    if "MLFLOW_RUN_ID" in os.environ:
        return None
    name = os.environ.get("MLFLOW_EXPERIMENT_NAME", DEFAULT_EXPERIMENT)
    with convert_registry_errors():
        if experiment := registry.client.get_experiment_by_name(name):
            return str(experiment.experiment_id)
        return str(registry.client.create_experiment(name, get_artifact_location(), EXPERIMENT_TAGS))


class RunRecorder:
    """Logs runs and registers versions of one name. Create it before training, to find an outage early."""

    def __init__(self, name: str, options: TrainingOptions) -> None:
        self._name = name
        self._options = options
        self._registry = Registry()
        self._experiment_id = open_experiment(self._registry)

    def record_training(self, result: TrainingResult) -> TrainingResult:
        """Log a run and register its model, and return `result` with its name and version."""
        with self._use_registry():
            return self._log_run(result, result.metrics)

    def record_comparison(self, comparison: ComparisonResult, reporter: Reporter) -> ComparisonResult:
        """Log a parent run, and a child for each variant. The best is registered first, to be a new name's champion."""
        metrics = {result.variant: result.metrics for result in comparison.ranking}
        registered_versions = {}
        with self._use_registry(), self._start_run(self._name, comparison.warnings):
            mlflow.log_param("variants", ", ".join(metrics))
            mlflow.log_dict(metrics, "metrics.json")
            mlflow.log_figure(plot_comparison(metrics), "comparison.png")
            for result in comparison.ranking:
                differences = comparison.against_best[result.variant]
                against_best = {f"auc_against_best{end}": differences[f"auc{end}"] for end in ("", "_low", "_high")}
                registered_versions[result.variant] = self._log_run(result, result.metrics | against_best)
        champion = get_alias_version(self._registry, self._name, CHAMPION)
        if champion is not None and champion.version not in (result.version for result in registered_versions.values()):
            reporter.report_notice(
                f"The champion is still {champion}, from before this comparison, and is what `{self._name}` means."
            )
        return replace(comparison, results={variant: registered_versions[variant] for variant in comparison.results})

    def _log_run(self, result: TrainingResult, metrics: Mapping[str, float]) -> TrainingResult:
        card, predictions = result.model.card, result.predictions
        figures = {}
        if predictions is not None:
            figures["roc"] = plot_roc(card.classes, predictions.labels, predictions.rankings)
            figures["calibration"] = plot_calibration(card.classes, predictions.labels, predictions.probabilities)
            if predictions.burdens is not None and predictions.true_burdens is not None:
                figures["burden"] = plot_burdens(predictions.true_burdens, predictions.burdens)
        with self._start_run(f"{self._name} {card.variant}", result.warnings):
            mlflow.log_params(self._get_parameters(result))
            mlflow.log_dict(card.importances, "marker_importances.json")
            mlflow.log_text(render_model_report(card, self._name), "model.html")
            for title, figure in figures.items():
                mlflow.log_figure(figure, f"{title}.png")
            version = publish_model(self._registry, result.model, self._name, metrics)
        return replace(result, name=version.name, version=version.version)

    def _get_parameters(self, result: TrainingResult) -> dict[str, object]:
        card, options = result.model.card, self._options
        transforms = {str(transform) for tube in card.tubes for transform in tube.panel.transforms}
        # The prefixes avoid MLproject's parameter names, since MLflow rejects a parameter logged in two spellings.
        return {
            "variant": card.variant,
            **{f"settings.{key}": value for key, value in card.settings.items()},
            "training.folds": result.folds,
            "training.repeats": options.repeats,
            "training.seed": options.seed,
            "training.max_cells": options.max_cells,
            "training.trials": result.trials,
            "training.held_out": "batches" if options.by_batch else "subjects",
            "cohort.fingerprint": card.training.fingerprint,
            "cohort.subjects": card.training.subjects,
            "cohort.cases": card.training.cases,
            "cohort.classes": ", ".join(card.classes),
            "cohort.covariates": ", ".join(covariate.name for covariate in card.covariates),
            "panel.markers": sum(tube.shape.markers for tube in card.tubes),
            "panel.transforms": ", ".join(sorted(transforms)),
        }

    @contextmanager
    def _start_run(self, run_name: str, warnings: list[str]) -> Iterator[None]:
        is_nested, description = mlflow.active_run() is not None, "\n\n".join(warnings) or None
        with mlflow.start_run(None, self._experiment_id, run_name, is_nested, description=description):
            yield

    @contextmanager
    def _use_registry(self) -> Iterator[None]:
        """Point MLflow's global tracking URI at the registry, and restore the caller's afterwards."""
        previous_variable = os.environ.get(TRACKING_URI_VARIABLE)
        previous_uri = mlflow.get_tracking_uri() if mlflow.is_tracking_uri_set() else None
        mlflow.set_tracking_uri(self._registry.uri)
        try:
            with convert_registry_errors():
                yield
        finally:
            # set_tracking_uri also writes the variable, which would override a later CYTOSERVE_HOME.
            mlflow.set_tracking_uri(None if previous_uri == previous_variable else previous_uri)
            os.environ.pop(TRACKING_URI_VARIABLE, None)
            if previous_variable is not None:
                os.environ[TRACKING_URI_VARIABLE] = previous_variable
        self._registry.rebuild_index()
