"""`validate`: evaluates a model on independent labelled cases."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Unpack

from cytoserve.data.channels import AliasAssignments
from cytoserve.data.manifest.reading import ManifestSource
from cytoserve.engine.predictor import Predictor
from cytoserve.errors import InputError, format_option
from cytoserve.evaluation.metrics import compute_metrics
from cytoserve.evaluation.validation.cases import evaluate_manifest, to_predictions
from cytoserve.evaluation.validation.report import ValidationReport, build_validation_report
from cytoserve.files import write_file
from cytoserve.registry.client import Registry
from cytoserve.registry.promotion import attach_validation_report
from cytoserve.reports.model.validation import render_validation_report
from cytoserve.workflows.cases import read_model_manifest
from cytoserve.workflows.options import LabelArguments, convert_argument, parse_manifest_options, validate_arguments


@dataclass(frozen=True)
class ValidationResult:
    """A model's performance on independent cases.

    Attributes:
        name: The model's registered name, or None.
        version: Its version number, or None.
        metrics: The same metrics as in training, with the most probable class as the prediction.
        report: The sensitivity and specificity, the limits, the dilution series and the agreement of the burdens.
        html: The report as a self-contained page.
        path: Where the page was written, or None.
    """

    name: str | None
    version: int | None
    metrics: dict[str, float]
    report: ValidationReport
    html: str = field(repr=False)
    path: Path | None

    def to_dict(self) -> dict[str, Any]:
        """Return the output of `validate --json`."""
        return {"name": self.name, "version": self.version, "report": self.path and str(self.path)} | asdict(
            self.report
        )


def validate(
    model: str | Predictor,
    manifest: ManifestSource,
    *,
    out: str | Path | None = None,
    alias: AliasAssignments | None = None,
    **options: Unpack[LabelArguments],
) -> ValidationResult:
    """Measure a model's accuracy, limits and linearity on labelled cases that it was not trained on.

    Args:
        model: `NAME`, `NAME@ALIAS` or `NAME/VERSION`, to whose version the page is attached; or a predictor, in which
            case the registry is not used.
        manifest: The cases, in any form that `train` accepts.
        out: An `.html` file, or a directory for `NAME-VERSION-validation.html`. None writes no file.
        alias: The files' spellings of the model's markers, as in `Predictor.predict`.
        **options: See `LabelArguments`.

    Raises:
        CytoserveError: If the manifest is invalid, lacks a class, or contains a training sample.
    """
    manifest_options = parse_manifest_options(validate_arguments(options, LabelArguments, validate), alias)
    out = convert_argument("out", out, str | Path | None)
    if isinstance(model, Predictor):
        version, predictor = None, model
    else:
        registry = Registry()
        version = registry.resolve_version(model)
        predictor = registry.load_predictor(version)
    card, identity = predictor.card, predictor.identity
    title = identity.variant if identity.name is None else f"{identity.name}/{identity.version}"
    path = None if out is None else _resolve_page_path(Path(out), title)
    cases = evaluate_manifest(predictor, read_model_manifest(manifest, manifest_options, card, labelled=True))
    report = build_validation_report(card, cases)
    html = render_validation_report(title, card.variant, report)
    if version is not None:
        # A limit that no dilution reached is stored as 1, so that it is worse than any specimen's.
        validated_lod = (report.limit_of_detection or 1.0) if report.dilutions else None
        attach_validation_report(registry, version, html, validated_lod)
    if path is not None:
        write_file(path, html.encode())
    metrics = compute_metrics(to_predictions(cases, card.classes), seed=0)
    return ValidationResult(identity.name, identity.version, metrics, report, html, path)


def _resolve_page_path(out: Path, title: str) -> Path:
    path = out / f"{title.replace('/', '-')}-validation.html" if out.is_dir() else out
    if path.suffix.lower() not in (".html", ".htm") or not path.parent.is_dir():
        raise InputError(
            "bad_option", f"{format_option('out', str(out))} must end in .html, in a directory that exists."
        )
    return path
