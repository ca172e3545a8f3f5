"""Generates docs/api.md from the docstrings of the public names. `make docs` runs it."""

import re
from pathlib import Path

import griffe
from griffe2md import ConfigDict, render_object_docs

PAGE_PATH = Path(__file__).with_name("api.md")
INTRODUCTION = """# API reference

`make docs` generates this page from the docstrings. [Python API](python.md) and [Adding a family](adding-a-family.md)
have examples.
"""
# By section, then by module under `cytoserve`.
PUBLIC_NAMES = {
    "Functions": {"": "train compare validate promote rollback load"},
    "Options": {"workflows.options": "ManifestArguments LabelArguments CohortArguments TrainingArguments"},
    "Workflow results": {
        "workflows.results": "TrainingResult ComparisonResult",
        "workflows.validation": "ValidationResult",
        "evaluation.validation.report": "ValidationReport",
        "workflows.promotion": "PromotionResult",
        "evaluation.comparison": "PairedComparison",
        "workflows.reporter": "Reporter",
    },
    "Prediction": {
        "engine.predictor": "Predictor",
        "engine.result": "Result Prediction SampleResult ModelIdentity Detail",
        "postprocessing.burden.estimation": "Burden",
        "postprocessing.quality.checks": "Flag",
    },
    "Errors": {
        "errors": "CytoserveError InputError LimitError NotFoundError UnavailableError",
        "workflows.promotion": "WorseModelError",
    },
    "HTTP client": {"client": "Client ServiceError"},
    "Model families": {
        "models.contract": "Family Network Fit",
        "models.card": "Shape",
        "models.training_set": "TrainingSet",
        "models.pooling": "MeanPool GroupPool HistogramPool JoinedPool PoolPart",
        "models.optimising": "balanced_loss minimise draw_seed",
        "models.settings": "require_between",
        "models.attribution": "AttentionAttribution",
        "models.findings": "Findings Table HeatMap Curves",
        "models.variants": "Variant BurdenMode VisitMode CellTypeMode",
    },
}
RENDER_CONFIG = ConfigDict(
    heading_level=3,
    members_order="source",
    inherited_members=False,
    show_if_no_docstring=False,
    show_object_full_path=False,
    show_root_members_full_path=False,
    show_signature_annotations=True,
    summary=False,
    line_length=10_000,  # Disables signature wrapping, which depends on whether Black is installed.
)


def render_page() -> str:
    """Return the Markdown of the API reference. The source is parsed, not imported."""
    package = griffe.load(
        "cytoserve", search_paths=[PAGE_PATH.parents[1] / "src"], docstring_parser="google", allow_inspection=False
    )
    sections = [INTRODUCTION]
    for title, names_by_module in PUBLIC_NAMES.items():
        sections.append(f"## {title}\n")
        for module_name, names in names_by_module.items():
            module = package[module_name] if module_name else package
            sections += [_render_member(module[name]) for name in names.split()]
    return "\n".join(sections)


def _render_member(member: griffe.Object | griffe.Alias) -> str:
    # Enum members are listed even if they have no docstring.
    is_enum = member.is_class and "Enum" in map(str, member.bases)
    markdown = render_object_docs(member, RENDER_CONFIG | {"show_if_no_docstring": is_enum}, format_md=True)
    # griffe2md renders a type parameter as a link with the text `Class[Parameter]`.
    markdown = re.sub(r"\[\w+\[(\w+)\]\]\(#[^)]*\)", r"\1", markdown)
    # It also links each name to an anchor that only MkDocs defines.
    return re.sub(r"\[([^\[\]]+)\]\(#[^)]*\)", r"\1", markdown)


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page(), encoding="utf-8")
