"""The served TerraFlow model: the abundances of the selected phenotypes, and a logistic regression on them."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import ClassVar, Self

import torch
from torch import Tensor, nn

from cytoserve.models.card import Shape
from cytoserve.models.contract import Network
from cytoserve.models.pooling import MeanPool
from cytoserve.models.terraflow.settings import SearchSettings, SigmoidSettings

ABUNDANCE_DETAIL = "abundances"
FRACTION_DETAIL = "shares_of_cells"


class TerraFlow(Network):
    """For a cell with marker positivities t, and a phenotype p with positive markers P and negative markers N:

        m_p = Π_{i in P} t_i · Π_{i in N} (1 - t_i)
        a_p = (mean of m_p over the cells) ^ power_p
        logits = W [a clipped to its training range, covariates] + b

    Attributes:
        root_transform: Whether power_p is 1 / K for a phenotype of K markers. Otherwise it is 1.
        terms: [depth, phenotypes], from `Lattice.get_terms`.
        powers: [phenotypes].
        slopes: [classes - 1, phenotypes], the derivative of each class's log odds against the first class with
            respect to each phenotype's fraction.
        ranges: [2, phenotypes], the minimum and maximum abundance in training.
        origins: [markers, 1], each marker's lower bound or threshold.
        spans: [markers, 1], each marker's upper bound minus its lower bound.
    """

    pool = MeanPool()
    root_transform: ClassVar[bool]
    terms: Tensor
    powers: Tensor
    slopes: Tensor
    ranges: Tensor
    origins: Tensor
    spans: Tensor

    def __init__(self, shape: Shape, settings: SearchSettings) -> None:
        super().__init__(shape, settings)
        self.register_buffer("origins", torch.zeros(shape.markers, 1))
        self.register_buffer("spans", torch.ones(shape.markers, 1))

    def set_phenotypes(self, terms: Tensor) -> None:
        """Store `terms`, [depth, phenotypes], and allocate the tensors whose size depends on the phenotype count."""
        lengths = (terms < 2 * self.shape.markers).sum(dim=0)
        phenotype_count = len(lengths)
        self.register_buffer("terms", terms[: int(lengths.max())].contiguous())
        self.register_buffer("powers", 1 / lengths if self.root_transform else torch.ones(phenotype_count))
        self.register_buffer("slopes", torch.zeros(self.shape.classes - 1, phenotype_count))
        self.register_buffer("ranges", torch.zeros(2, phenotype_count))
        self.regression = nn.Linear(phenotype_count + self.shape.covariates, self.shape.classes)

    @classmethod
    def restore(cls, shape: Shape, settings: SearchSettings, state: Mapping[str, Tensor]) -> Self:
        network = cls(shape, settings)
        network.set_phenotypes(state["terms"])
        network.load_state_dict(state)
        return network

    @abstractmethod
    def compute_positivity(self, cells: Tensor) -> Tensor:
        """Map [markers, cells] to t, of the same shape, from 0 to 1."""

    def compute_memberships(self, cells: Tensor, terms: Tensor) -> Tensor:
        """Map [markers, cells] to m, [phenotypes, cells], for `terms` of [depth, phenotypes]."""
        positivity = self.compute_positivity(cells)
        padded_positivity = torch.cat([positivity, torch.ones_like(positivity[:1])])
        factors = torch.cat([padded_positivity, 1 - padded_positivity])
        factor_rows = terms // 2 + terms % 2 * (self.shape.markers + 1)
        memberships = factors.index_select(0, factor_rows[0])
        for rows in factor_rows[1:]:
            memberships = memberships * factors.index_select(0, rows)
        return memberships

    def cells(self, cells: Tensor) -> Tensor:
        """Return the score, then m. The score is the largest first-order effect on log odds against the first class."""
        memberships = self.compute_memberships(cells, self.terms)
        return torch.cat([(self.slopes @ memberships).amax(dim=0, keepdim=True), memberships])

    def compute_abundances(self, pooled: Tensor) -> Tensor:
        """Map [cases, 1, 1 + phenotypes] to a, [cases, phenotypes]."""
        return pooled[:, 0, 1:] ** self.powers

    def head(self, pooled: Tensor, present: Tensor, covariates: Tensor) -> Tensor:
        # A phenotype with little variance in training has a large weight, and would dominate outside its range.
        abundances = torch.minimum(torch.maximum(self.compute_abundances(pooled), self.ranges[0]), self.ranges[1])
        logits: Tensor = self.regression(torch.cat([abundances, covariates], dim=1))
        return logits

    def details(self, pooled: Tensor, present: Tensor, covariates: Tensor) -> dict[str, Tensor]:
        return {ABUNDANCE_DETAIL: self.compute_abundances(pooled), FRACTION_DETAIL: pooled[:, 0, 1:]}


class SigmoidTerraFlow(TerraFlow):
    """Continuous positivity: t = sigmoid(alpha + (beta - alpha) u), where u = clip((x - origin) / span, 0, 1)."""

    root_transform = True

    def __init__(self, shape: Shape, settings: SigmoidSettings) -> None:
        super().__init__(shape, settings)
        self.alpha = settings.alpha
        self.beta = settings.beta

    def compute_positivity(self, cells: Tensor) -> Tensor:
        scaled_cells = ((cells - self.origins) / self.spans).clamp(0, 1)
        # ONNX Runtime's sigmoid has a relative error of a few parts in 1,000 near 0, which the K-th root would expose.
        return torch.reciprocal(1 + torch.exp((self.alpha - self.beta) * scaled_cells - self.alpha))


class BooleanTerraFlow(TerraFlow):
    """Boolean positivity: t = 1 above the marker's threshold, and otherwise 0."""

    root_transform = False

    def compute_positivity(self, cells: Tensor) -> Tensor:
        return (cells > self.origins).to(cells.dtype)
