import copy
import pickle
from typing import ClassVar

import pytest
import torch
from torch import nn

from cytoserve.models.contract import StoredModule


class RenamedModule(StoredModule):
    stored_keys: ClassVar = {"scale": "old_scale", "layer": "old_layer"}

    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.rand(2))
        self.register_buffer("scale_limit", torch.rand(2))
        self.layer = nn.Linear(2, 2, bias=False)


@pytest.mark.parametrize(
    "copy_module", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))], ids=["deepcopy", "pickle"]
)
def test_nested_module_saves_and_loads_stored_keys(copy_module):
    source = nn.Sequential(RenamedModule())
    target = copy_module(nn.Sequential(RenamedModule()))
    state = source.state_dict()
    target.load_state_dict(state)
    assert set(state) == {"0.old_scale", "0.scale_limit", "0.old_layer.weight"}
    torch.testing.assert_close(dict(target.state_dict()), dict(state), rtol=0, atol=0)
