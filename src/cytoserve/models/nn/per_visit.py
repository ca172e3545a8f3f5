"""An adapter that fits a single-visit family to longitudinal cases, so that it can be compared on the same cases."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from cytoserve.models.card import Shape
from cytoserve.models.contract import Family, Fit, Network
from cytoserve.models.nn.heads import LinearHead
from cytoserve.models.training_set import TrainingSet


def wrap_per_visit(family: Family[Any]) -> Family[Any]:
    """Return a family that applies one network of `family` to each visit, and a logistic regression to the logits."""

    class PerVisitNetwork(Network):
        stored_keys: ClassVar = {"visit_head": "joiner"}

        def __init__(self, shape: Shape, inner: Network) -> None:
            super().__init__(shape, None)
            self.inner = inner
            self.pool = inner.pool
            self.visit_head = LinearHead(shape, shape.classes, inverse_penalty=1.0)

        @classmethod
        def restore(cls, shape: Shape, settings: Any, state: Mapping[str, Tensor]) -> Self:
            inner_state = {key.removeprefix("inner."): state[key] for key in state if key.startswith("inner.")}
            network = cls(shape, family.network.restore(_to_single_visit(shape), settings, inner_state))
            network.load_state_dict(state)
            return network

        def cells(self, cells: Tensor) -> Tensor:
            return self.inner.cells(cells)

        def compute_visit_logits(self, pooled: Tensor, present: Tensor) -> Tensor:
            """Return the inner network's logits, [cases, visits, classes]."""
            # A missing visit is filled with the mean of the case's visits, so that the inner head never divides by 0.
            case_means = pooled.sum(dim=1, keepdim=True) / present.sum(dim=1)[:, None, None]
            visits = torch.where(present[:, :, None] > 0, pooled, case_means).flatten(end_dim=1)[:, None]
            logits = self.inner.head(visits, torch.ones_like(visits[:, :, 0]), visits[:, 0, :0])
            return logits.reshape(-1, self.shape.visits, self.shape.classes)

        def head(self, pooled: Tensor, present: Tensor, covariates: Tensor) -> Tensor:
            logits: Tensor = self.visit_head(self.compute_visit_logits(pooled, present), present, covariates)
            return logits

    def fit_per_visit(data: TrainingSet, settings: Any) -> Fit:
        cases = data.sample_case
        visits_as_cases = replace(
            data,
            shape=_to_single_visit(data.shape),
            sample_case=torch.arange(len(cases)),
            sample_visit=torch.zeros_like(cases),
            labels=data.labels[cases],
            subjects=data.subjects[cases],
            covariates=data.covariates[cases, :0],
        )
        inner_fit = family.fit(visits_as_cases, settings)
        network = PerVisitNetwork(data.shape, inner_fit.network)
        with torch.no_grad():
            pooled = data.by_case(data.pool_samples(network.cells, network.pool))
            logits = network.compute_visit_logits(pooled, data.present)
        network.visit_head.fit(logits, data.present, data.covariates, data.labels, data.subjects)
        return Fit(network, inner_fit.findings)

    return Family(family.settings, PerVisitNetwork, fit_per_visit)


def _to_single_visit(shape: Shape) -> Shape:
    return replace(shape, visits=1, covariates=0)
