import pytest
import torch

from cytoserve.models.card import Shape
from cytoserve.models.cytogpnet.trajectory import TrajectoryHead, centre_summaries


def test_missing_visit_is_not_interpreted_as_change():
    generator = torch.Generator().manual_seed(0)
    summaries = torch.randn(200, 1, generator=generator) + 0.1 * torch.randn(200, 2, generator=generator)
    head = TrajectoryHead(Shape(markers=1, classes=2, visits=2))
    presence_mask = torch.ones(200, 2)
    presence_mask[summaries[:, 0] > 1, 1] = 0  # Dropout depends on the level at the first visit.
    head.fit_scales(centre_summaries(summaries, presence_mask), presence_mask)
    assert head.change_deviation < 0.1
    level, *changes = head.compute_features(torch.tensor([2.0, 0.0]), torch.tensor([1.0, 0.0]))
    assert level == pytest.approx(2, abs=0.3)
    assert max(map(abs, changes)) < 0.3
