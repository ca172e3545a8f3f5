"""The records that are added to a registered model after training: its promotions and validation reports."""

import datetime
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field

from cytoserve.errors import InputError, NotFoundError
from cytoserve.registry.client import VALIDATED_LOD_TAG, Registry, convert_registry_errors
from cytoserve.registry.references import ModelVersion

PROMOTION_TAG_PREFIX = "cytoserve.promotion."
VALIDATION_TAG = "cytoserve.validation"


@dataclass(frozen=True)
class Promotion:
    """One assignment of an alias. The field names are keys of the JSON in its MLflow tag.

    Attributes:
        time: The UTC time in ISO 8601 format.
        by: The name of the user.
        alias: The alias that was assigned.
        version: The version number that received the alias.
        replaced: The version number that had the alias before, or None.
        rollback: Whether this assignment reverted an earlier one.
        evidence: The metrics of the comparison with the champion, if one was run.
    """

    time: str
    by: str
    alias: str
    version: int
    replaced: int | None
    rollback: bool = False
    evidence: dict[str, float] = field(default_factory=dict)


def get_alias_version(registry: Registry, name: str, alias: str) -> ModelVersion | None:
    """Return the version of the model `name` that has `alias`, or None."""
    try:
        return registry.resolve_version(f"{name}@{alias}")
    except NotFoundError:
        return None


def promote_version(
    registry: Registry,
    version: ModelVersion,
    alias: str,
    by: str,
    evidence: Mapping[str, float],
    rollback: bool = False,
) -> Promotion:
    """Assign `alias` to `version`, and store and return the record. `Promotion` describes the other parameters."""
    previous_version = get_alias_version(registry, version.name, alias)
    registry.set_alias(version, alias)
    timestamp = datetime.datetime.now(datetime.UTC)
    promotion = Promotion(
        time=timestamp.isoformat("T", "seconds"),
        by=by,
        alias=alias,
        version=version.version,
        replaced=previous_version.version if previous_version else None,
        rollback=rollback,
        evidence=dict(evidence),
    )
    with convert_registry_errors():
        tag_key = f"{PROMOTION_TAG_PREFIX}{timestamp:%Y%m%dT%H%M%S.%f}"
        registry.client.set_registered_model_tag(version.name, tag_key, json.dumps(asdict(promotion)))
    registry.rebuild_index()
    return promotion


def list_promotions(registry: Registry, name: str) -> list[Promotion]:
    """Return the promotions of the model `name`, oldest first."""
    with convert_registry_errors():
        tags = registry.client.get_registered_model(name).tags
    return [Promotion(**json.loads(tags[key])) for key in sorted(tags) if key.startswith(PROMOTION_TAG_PREFIX)]


def get_rollback_version(registry: Registry, current_version: ModelVersion, alias: str) -> ModelVersion:
    """Return the version that had `alias` before `current_version`.

    Promotions form a stack and a rollback pops it, so repeated rollbacks return successively older versions.

    Raises:
        InputError: The promotion of `current_version` is not at the top of the stack.
    """
    undo_stack: list[Promotion] = []
    for promotion in list_promotions(registry, current_version.name):
        if promotion.alias == alias and promotion.replaced not in (None, promotion.version):
            undo_stack = undo_stack[:-1] if promotion.rollback else [*undo_stack, promotion]
    if undo_stack and undo_stack[-1].version == current_version.version:
        return registry.resolve_version(f"{current_version.name}/{undo_stack[-1].replaced}")
    raise InputError(
        "no_rollback",
        f"There is no recorded promotion of {current_version} to {alias} to undo. Promote a specific version instead.",
    )


def attach_validation_report(
    registry: Registry, version: ModelVersion, html: str, validated_lod: float | None = None
) -> None:
    """Add the report `html` to the artifacts of the version's run, and point the version's validation tag to it.

    `validated_lod` is stored in a second tag. With None, the limit of an earlier validation is kept.
    """
    artifact_path = f"validation/{datetime.datetime.now(datetime.UTC):%Y%m%dT%H%M%S.%f}.html"
    with convert_registry_errors():
        run_id = registry.client.get_model_version(version.name, str(version.version)).run_id
        registry.client.log_text(run_id, html, artifact_path)
        artifact_uri = f"runs:/{run_id}/{artifact_path}"
        registry.client.set_model_version_tag(version.name, str(version.version), VALIDATION_TAG, artifact_uri)
        if validated_lod is not None:
            registry.client.set_model_version_tag(
                version.name, str(version.version), VALIDATED_LOD_TAG, repr(validated_lod)
            )
    registry.rebuild_index()
