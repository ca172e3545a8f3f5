"""Summaries that are trained end to end on the labels: CellCnn, its deep form, and a deep set."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import dropout, normalize, one_hot

from cytoserve.models.baselines.settings import SetSettings
from cytoserve.models.baselines.summaries import Summary, SummaryFitter
from cytoserve.models.card import Shape
from cytoserve.models.nn.layers import build_mlp
from cytoserve.models.optimising import balanced_loss, minimise
from cytoserve.models.pooling import HistogramPool, MeanPool
from cytoserve.models.training_set import TrainingSet

MAX_RESPONSE = 16.0
RESPONSE_BINS = 512
CASES_PER_STEP = 24
MAX_STEP_VALUES = 1 << 20
MIN_CELLS_PER_SAMPLE = 24

MAX_GRAPH_CELLS = 24_000
MAX_GRAPH_VALUES = 1 << 22
QUERY_STRIDE = 4
NEIGHBOUR_COUNT = 20
CANDIDATES_PER_CENTRE = 50
MAX_COSINE_SIMILARITY = 0.8


class SetNetwork(Summary):
    """Filters on each cell, the mean of each filter's top `top_share` of responses, then optional dense layers."""

    name = "learnt filters"

    def __init__(self, shape: Shape, settings: SetSettings) -> None:
        super().__init__()
        self._shape = shape
        self._settings = settings
        self.output_count = self.pooled_count = settings.filters[-1]
        self.filters = build_mlp([shape.markers, *settings.filters])
        self.dense = build_mlp([self.output_count, *settings.dense])
        if settings.top_share == 1:
            self.pool = MeanPool()
        else:
            self.pool = HistogramPool(0, MAX_RESPONSE, RESPONSE_BINS, [1 - settings.top_share], "mean_above")

    def forward(self, cells: Tensor) -> Tensor:
        responses: Tensor = self.filters(cells[: self._shape.markers]).clamp(0.0, MAX_RESPONSE)
        return responses

    @property
    def feature_count(self) -> int:
        return self._settings.dense[-1] if self._settings.dense else self.output_count

    def compute_features(self, pooled: Tensor) -> Tensor:
        if not self._settings.dense:
            return pooled
        hidden: Tensor = self.dense(pooled.reshape(-1, self.output_count).T).T
        return torch.tanh(hidden).reshape(*pooled.shape[:-1], self.feature_count)

    def prepare_fitter(self, data: TrainingSet) -> SummaryFitter:
        graph = _NeighbourGraph(data)

        def fit_filters(cases: Tensor) -> Tensor:
            self._initialise_weights(graph.find_enriched_centres(cases, (self._settings.filters[0] + 1) // 2))
            self._train_weights(data, cases)
            return data.pool_samples(self, self.pool)

        return fit_filters

    @torch.no_grad()
    def _initialise_weights(self, centres: Tensor) -> None:
        """Randomise all weights, then set the leading first-layer filters to the directions of `centres`.

        A randomly initialised filter seldom converges to a population of under 1%.
        """
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                layer.reset_parameters()
        self.filters[0].get_parameter("weight")[: len(centres)] = normalize(centres)

    def _train_weights(self, data: TrainingSet, cases: Tensor) -> None:
        """Train the filters and dense layers on `cases`, through a temporary linear classifier."""
        settings = self._settings
        shape = self._shape
        classifier = nn.Linear(shape.visits * self.feature_count + shape.covariates, shape.classes)
        nn.init.zeros_(classifier.weight)
        max_cell_count = MAX_STEP_VALUES // (CASES_PER_STEP * shape.visits * shape.markers)
        cell_count = max(MIN_CELLS_PER_SAMPLE, min(settings.cells, max_cell_count))

        def compute_loss(_: int) -> Tensor:
            batch_cases = cases[torch.randperm(len(cases))[:CASES_PER_STEP]]
            samples = torch.isin(data.sample_case, batch_cases).nonzero()[:, 0]
            cell_indices = torch.randint(2**31, (len(samples), cell_count)) % data.sizes[samples, None]
            rows = data.offsets[samples, None] + cell_indices
            cells = data.cells.index_select(0, rows.flatten()).unflatten(0, rows.shape)
            cells += settings.shift * torch.randn(len(samples), 1, shape.inputs)
            responses = self(cells.flatten(end_dim=1).T).unflatten(1, rows.shape)
            if settings.top_share < 1:
                responses = responses.topk(math.ceil(settings.top_share * cell_count), sorted=False).values
            features = self.compute_features(responses.mean(dim=2).T)
            # Centring lets the filters train before the classifier's bias has converged to the features' mean.
            case_features = data.by_case(features - features.mean(dim=0), samples)[batch_cases]
            case_features = dropout(case_features.flatten(start_dim=1), settings.dropout)
            logits = classifier(torch.cat([case_features, data.covariates[batch_cases]], dim=1))
            mean_magnitude = self.filters[0].get_parameter("weight").abs().mean()
            return balanced_loss(logits, data.labels[batch_cases]) + settings.l1_penalty * mean_magnitude

        parameters = [*self.parameters(), *classifier.parameters()]
        minimise(compute_loss, parameters, settings.steps, settings.learning_rate, settings.weight_decay)


class _NeighbourGraph:
    """The nearest neighbours in other subjects of a subsample of cells. It is built once, without the labels."""

    def __init__(self, data: TrainingSet) -> None:
        sample_count = len(data.sizes)
        cells_per_sample = max(1, min(MAX_GRAPH_CELLS, MAX_GRAPH_VALUES // data.shape.markers) // sample_count)
        self._labels = data.labels
        self._cells = data.subsample_cells(cells_per_sample * sample_count)[:, : data.shape.markers]
        self._cell_cases = data.sample_case.repeat_interleave(data.sizes.clamp(max=cells_per_sample))
        cell_subjects = data.subjects[self._cell_cases]
        norm_terms = self._cells.square().sum(dim=1) / -2
        neighbours = []
        for subject in cell_subjects.unique():
            in_subject = cell_subjects == subject
            queries = self._cells[in_subject][::QUERY_STRIDE]
            similarities = torch.addmm(norm_terms.masked_fill(in_subject, -torch.inf), queries, self._cells.T)
            neighbours.append(similarities.topk(min(NEIGHBOUR_COUNT, len(norm_terms)), sorted=False).indices)
        self._neighbours = torch.cat(neighbours)

    def find_enriched_centres(self, cases: Tensor, max_count: int) -> Tensor:
        """Return the centres, [up to max_count, markers], of dissimilar neighbourhoods that are enriched for a class.

        Neighbourhoods are ranked by Σ_k O_k log(O_k / E_k), over the observed and expected class counts of the cells
        that belong to `cases`.
        """
        cell_classes = one_hot(self._labels[self._cell_cases]) * torch.isin(self._cell_cases, cases)[:, None]
        class_fractions = cell_classes.sum(dim=0) / cell_classes.sum()
        observed_counts = cell_classes[self._neighbours].sum(dim=1)
        expected = (observed_counts.sum(dim=1, keepdim=True) * class_fractions).clamp(min=1e-9)
        enrichment = torch.xlogy(observed_counts, observed_counts / expected).sum(dim=1)
        ranking = enrichment.topk(min(CANDIDATES_PER_CENTRE * max_count, len(enrichment))).indices
        candidates = self._cells[self._neighbours[ranking]].mean(dim=1)
        centres: list[Tensor] = []
        while len(candidates) and len(centres) < max_count:
            centres.append(candidates[0])
            similarities = normalize(candidates[1:]) @ normalize(candidates[:1])[0]
            candidates = candidates[1:][similarities < MAX_COSINE_SIMILARITY]
        return torch.stack(centres)
