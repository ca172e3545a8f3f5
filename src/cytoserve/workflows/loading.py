"""Loads a registered model."""

from cytoserve.engine.predictor import Predictor
from cytoserve.registry.client import Registry


def load(reference: str, device: str | None = None) -> Predictor:
    """Load a model from the registry.

    Args:
        reference: `NAME` for the champion, `NAME@ALIAS` or `NAME/VERSION`.
        device: `auto`, `cpu`, `cuda`, `cuda:N` or `torch-cpu`. It defaults to `CYTOSERVE_DEVICE`.

    Raises:
        CytoserveError: If the registry has no such model or is unavailable, or the stored model is damaged.
    """
    registry = Registry()
    return registry.load_predictor(registry.resolve_version(reference), device)
