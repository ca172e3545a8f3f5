"""`train`, `compare` and the robustness studies.

A cohort is validated before torch and MLflow are imported, so that an invalid manifest is reported at once.
"""

import hashlib
from collections.abc import Iterator
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from cytoserve.data.manifest.reading import Manifest, ManifestSource, read_manifest
from cytoserve.errors import InputError, format_option
from cytoserve.files import remove_path
from cytoserve.models.variants import DEFAULT_COMPARISON, VARIANTS, BurdenMode, Variant, VisitMode, find_variant
from cytoserve.parallel import use_ray_cluster
from cytoserve.registry.location import get_home_directory
from cytoserve.registry.references import check_model_name
from cytoserve.reports.exports.case_table import check_table_path, write_case_table
from cytoserve.training.cohort.cell_labels import attach_cell_labels
from cytoserve.training.cohort.loading import Cohort
from cytoserve.training.cohort.options import TrainingOptions
from cytoserve.workflows.options import (
    Names,
    TrainingArguments,
    convert_argument,
    parse_cohort_options,
    parse_names,
    parse_training_options,
    read_setting_overrides,
    validate_arguments,
)
from cytoserve.workflows.reporter import Reporter
from cytoserve.workflows.tasks import TrainingTask, create_tasks, load_cohorts, report_tasks

if TYPE_CHECKING:
    import pandas as pd

    from cytoserve.evaluation.robustness import RobustnessResult
    from cytoserve.workflows.results import ComparisonResult, TrainingResult
    from cytoserve.workflows.tracking import RunRecorder


def train(
    cohort: ManifestSource,
    model: str = "auto",
    name: str | None = None,
    *,
    cell_labels: str | Path | None = None,
    oof: str | Path | None = None,
    reporter: Reporter | None = None,
    **options: Unpack[TrainingArguments],
) -> TrainingResult:
    """Cross-validate a variant on a cohort, fit it to all cases, and register it.

    Args:
        cohort: The path of a manifest or of an h5ad file, an AnnData, or a DataFrame with a row for each sample, whose
            `file` column holds paths or in-memory samples.
        model: The name of the variant.
        name: The name to register the model under. None registers nothing.
        cell_labels: For `csnn-mrd`, a directory with a file of 0 and 1 for each gated sample.
        oof: A `.csv` or `.xlsx` file to write the out-of-fold predictions to.
        reporter: Receives the notices and the progress. By default they go to the `cytoserve` logger.
        **options: See `TrainingArguments`.

    Returns:
        The metrics, the out-of-fold predictions, the predictor and the registered version.

    Raises:
        CytoserveError: If an option or the cohort is invalid, or the registry is unavailable. Nothing is registered.
    """
    reporter, options = reporter or Reporter(), validate_arguments(options, TrainingArguments, train)
    oof = convert_argument("oof", oof, str | Path | None)
    cell_labels = convert_argument("cell_labels", cell_labels, str | Path | None)
    variant, training_options = find_variant(model), parse_training_options(options, requires_folds=oof is not None)
    if name is not None:
        check_model_name(name)
    if cell_labels is not None and variant.burden_mode is not BurdenMode.CALIBRATED_COUNT:
        raise InputError("bad_option", f"{variant.name} cannot use {format_option('cell_labels')}. csnn-mrd can.")
    overrides = read_setting_overrides(options)
    manifest, cohorts, _ = _load_cohorts(cohort, [variant], options)
    _check_oof_path(oof, manifest)
    if cell_labels is not None:
        cohorts[variant] = attach_cell_labels(cohorts[variant], Path(cell_labels))
    (task,) = create_tasks(cohorts, overrides)
    warnings = report_tasks([task], training_options, reporter)
    recorder = _open_recorder(name, training_options)
    with use_ray_cluster(options.get("ray")):
        result = replace(_run_task(task, training_options, reporter), warnings=warnings)
    if recorder is not None:
        result = recorder.record_training(result)
    _write_oof(result.oof_predictions, oof)
    return result


def compare(
    cohort: ManifestSource,
    models: Names = DEFAULT_COMPARISON,
    name: str | None = None,
    *,
    oof: str | Path | None = None,
    reporter: Reporter | None = None,
    **options: Unpack[TrainingArguments],
) -> ComparisonResult:
    """Cross-validate several variants on the same cases and folds.

    Args:
        cohort: As for `train`.
        models: The names of the variants, or `all` for every variant that can use the cohort.
        name: If given, each variant is registered as a version of this name, the best first. Finished folds are then
            kept in `CYTOSERVE_HOME` until the end, so that an interrupted comparison of files resumes.
        oof: A `.csv` or `.xlsx` file to write the out-of-fold predictions to.
        reporter: As for `train`.
        **options: See `TrainingArguments`. The setting `steps` applies to every variant that has it, and
            `cellcnn.steps` to that variant.

    Returns:
        Each variant's `TrainingResult`, and its paired differences from the best.
    """
    reporter, options = reporter or Reporter(), validate_arguments(options, TrainingArguments, compare)
    models, oof = convert_argument("models", models, Names), convert_argument("oof", oof, str | Path | None)
    training_options = parse_training_options(options, requires_folds=True)
    if name is not None:
        check_model_name(name)
    variant_names = parse_names(models) or [str(models)]
    skips_unsuitable = [variant_name.lower() for variant_name in variant_names] == ["all"]
    variants = list(dict.fromkeys(map(find_variant, VARIANTS if skips_unsuitable else variant_names)))
    overrides = read_setting_overrides(options)
    manifest, cohorts, errors = _load_cohorts(cohort, variants, options, skips_unsuitable=skips_unsuitable)
    _check_oof_path(oof, manifest)
    skipped_variants = {}

    def skip_variant(variant: Variant, error: InputError) -> None:
        skipped_variants[variant.name] = " ".join(error.message.split())
        reporter.report_notice(f"{variant.name} is left out: {skipped_variants[variant.name]}")

    for variant, error in errors.items():
        skip_variant(variant, error)
    tasks = create_tasks(cohorts, overrides)
    warnings = report_tasks(tasks, training_options, reporter)
    recorder = _open_recorder(name, training_options)
    cache_directories = {
        task.variant: get_home_directory() / "folds" / _compute_cache_key(task, training_options, manifest)
        for task in tasks
        if recorder is not None
    }
    results: list[TrainingResult] = []
    with use_ray_cluster(options.get("ray")):
        for task in tasks:
            try:
                result = _run_task(task, training_options, reporter, cache_directories.get(task.variant))
                results.append(replace(result, warnings=warnings))
            except InputError as error:
                if not skips_unsuitable or (task is tasks[-1] and not results):
                    raise
                skip_variant(task.variant, error)

    from cytoserve.evaluation.comparison import compare_with_best
    from cytoserve.workflows.results import ComparisonResult

    predictions = [result.predictions for result in results if result.predictions is not None]
    differences = compare_with_best(predictions, [result.metrics for result in results], training_options.seed)
    comparison = ComparisonResult(
        results={result.variant: result for result in results},
        against_best={result.variant: values for result, values in zip(results, differences, strict=True)},
        skipped=skipped_variants,
        warnings=warnings,
    )
    if recorder is not None:
        comparison = recorder.record_comparison(comparison, reporter)
    for directory in cache_directories.values():
        remove_path(directory)
    _write_oof(comparison.oof_predictions, oof)
    return comparison


def study_robustness(
    cohort: ManifestSource,
    model: str = "auto",
    studies: Names | None = None,
    *,
    reporter: Reporter | None = None,
    **options: Unpack[TrainingArguments],
) -> Iterator[RobustnessResult]:
    """Cross-validate a variant with fewer cells, fewer subjects, missing visits and wrong cell types.

    Args:
        cohort: As for `train`.
        model: The name of the variant.
        studies: Any of `cells`, `subjects`, `visits` and `cell-types`. By default, all that apply to the cohort.
        reporter: As for `train`.
        **options: See `TrainingArguments`.

    Yields:
        The result of the intact cohort, and then that of each level of each study.
    """
    reporter, options = reporter or Reporter(), validate_arguments(options, TrainingArguments, study_robustness)
    variant, training_options = find_variant(model), parse_training_options(options, requires_folds=True)
    if training_options.trials:
        raise InputError(
            "bad_option",
            f"the studies use one set of settings. Use {format_option('set')} instead of {format_option('trials')}.",
        )
    requested_studies = list(dict.fromkeys(study.lower() for study in parse_names(studies)))
    overrides = read_setting_overrides(options)
    _, cohorts, _ = _load_cohorts(
        cohort, [variant], options, VisitMode.LONGITUDINAL if "visits" in requested_studies else None
    )
    (task,) = create_tasks(cohorts, overrides)

    from cytoserve.evaluation.robustness import list_applicable_studies, run_studies

    valid_studies = list_applicable_studies(task.cohort)
    if invalid_studies := [study for study in requested_studies if study not in valid_studies]:
        raise InputError(
            "bad_option",
            f"{variant.name} on this cohort has no study {invalid_studies[0]}. It has {', '.join(valid_studies)}.",
        )
    report_tasks([task], training_options, reporter)
    with use_ray_cluster(options.get("ray")):
        yield from run_studies(
            task.cohort, variant, task.settings, requested_studies or valid_studies, training_options
        )


def _load_cohorts(
    source: ManifestSource,
    variants: list[Variant],
    options: TrainingArguments,
    visit_mode: VisitMode | None = None,
    skips_unsuitable: bool = False,
) -> tuple[Manifest, dict[Variant, Cohort], dict[Variant, InputError]]:
    """Raise the first variant's error, unless `skips_unsuitable` is set and another variant can use the cohort."""
    cohort_options = parse_cohort_options(options)
    manifest = read_manifest(source, cohort_options, cohort_options.covariates)
    cohorts, errors = load_cohorts(manifest, variants, cohort_options, visit_mode)
    if errors and not (skips_unsuitable and cohorts):
        variant, error = next(iter(errors.items()))
        raise InputError(error.code, f"for {variant.name}, {error.message}") if cohorts else error
    return manifest, cohorts, errors


def _open_recorder(name: str | None, options: TrainingOptions) -> RunRecorder | None:
    if name is None:
        return None
    from cytoserve.workflows.tracking import RunRecorder

    return RunRecorder(name, options)


def _run_task(
    task: TrainingTask, options: TrainingOptions, reporter: Reporter, cache_directory: Path | None = None
) -> TrainingResult:
    from cytoserve.workflows.pipeline import train_model

    with reporter.track_progress(f"Training {task.variant.name}") as report_progress:
        return train_model(
            task.cohort,
            task.variant,
            task.settings,
            options,
            fixed_settings=task.fixed_settings,
            cache_directory=cache_directory,
            report_progress=report_progress,
        )


def _compute_cache_key(task: TrainingTask, options: TrainingOptions, manifest: Manifest) -> str:
    """Hash everything that a fold's scores depend on, including the order of the cases."""
    cohort = task.cohort
    inputs = [
        metadata.version("cytoserve"),
        task.variant.name,
        task.settings,
        sorted(task.fixed_settings),
        replace(options, jobs=None),
        manifest.compensated,
        manifest.version_stamp,
        [(case.subject, sorted(case.batches), case.case.samples[0].sample.sha256) for case in cohort.cases],
        cohort.fingerprint,
        cohort.classes,
        cohort.tubes,
        cohort.visits,
    ]
    return hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]


def _check_oof_path(path: str | Path | None, manifest: Manifest) -> None:
    if path is not None:
        files = [file for row in manifest.rows for file in row.input_paths]
        check_table_path(Path(path), [Path(manifest.name), *files], "oof")


def _write_oof(table: pd.DataFrame, path: str | Path | None) -> None:
    if path is not None:
        write_case_table(table.astype(object).where(table.notna(), None).to_dict("records"), Path(path))
