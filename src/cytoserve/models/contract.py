"""The interface of a model family. Training, the engine, the registry and the service depend on nothing else."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

from torch import Tensor, nn

from cytoserve.models.attribution import Attribution
from cytoserve.models.card import Shape
from cytoserve.models.pooling import Pool
from cytoserve.models.training_set import TrainingSet


class StoredModule(nn.Module):
    """A module whose `state_dict` keys can differ from its attribute names.

    The keys are written to safetensors files, so they must not change when an attribute is renamed.

    Attributes:
        stored_keys: Maps the name of a buffer, parameter or submodule to its key. The default key is the name.
    """

    stored_keys: ClassVar[Mapping[str, str]] = {}

    def __init__(self) -> None:
        super().__init__()
        if self.stored_keys:
            self.register_state_dict_post_hook(_convert_to_stored_keys)  # type: ignore[no-untyped-call]
            self.register_load_state_dict_pre_hook(_convert_from_stored_keys)  # type: ignore[no-untyped-call]


def _convert_to_stored_keys(module: StoredModule, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    for attribute, stored_key in module.stored_keys.items():
        _rename_keys(state, prefix + attribute, prefix + stored_key)


def _convert_from_stored_keys(module: StoredModule, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    for attribute, stored_key in module.stored_keys.items():
        _rename_keys(state, prefix + stored_key, prefix + attribute)


def _rename_keys(state: dict[str, Tensor], old_path: str, new_path: str) -> None:
    """Rename the key `old_path`, and every key nested under it, in place."""
    for key in list(state):
        if key == old_path or key.startswith(f"{old_path}."):
            state[new_path + key.removeprefix(old_path)] = state.pop(key)


class Network(StoredModule, ABC):
    """The only definition of a model's mathematics: a cell function, a pool and a head.

    Attributes:
        shape: The tensor dimensions that the network was built for.
        pool: Reduces the outputs of `cells` over a sample, to the input of `head`.
        attribution: How the engine splits a case's logit exactly among its cells, or None if it cannot be split.
    """

    pool: Pool
    attribution: Attribution | None = None

    def __init__(self, shape: Shape, settings: Any) -> None:
        super().__init__()
        self.shape = shape

    @abstractmethod
    def cells(self, cells: Tensor) -> Tensor:
        """Map [inputs, cells] to [outputs, cells], independently for each cell. Output 0 is the cell score."""

    @abstractmethod
    def head(self, pooled: Tensor, present: Tensor, covariates: Tensor) -> Tensor:
        """Return the logits, [cases, classes].

        Args:
            pooled: [cases, visits, pooled values].
            present: [cases, visits], 1 where the case has the visit and otherwise 0.
            covariates: [cases, covariates].
        """

    def details(self, pooled: Tensor, present: Tensor, covariates: Tensor) -> dict[str, Tensor]:
        """Return additional tables for the result, each [cases, entries], from the arguments of `head`.

        `Fit.detail_names` names the entries.
        """
        return {}

    def uncertainty(self) -> dict[str, Callable[[Tensor], Tensor]]:
        """Return the additional functions of [inputs, cells] that a network with a posterior provides.

        `DRAWS` returns [outputs, draws, cells]: the outputs of `cells`, then those under fixed posterior draws.
        `VARIANCE` returns [1, cells]: the variance of each cell score.
        """
        return {}

    @classmethod
    def restore(cls, shape: Shape, settings: Any, state: Mapping[str, Tensor]) -> Self:
        """Build the network and load `state`. Override this if training determines the size of a tensor."""
        network = cls(shape, settings)
        network.load_state_dict(state)
        return network


@dataclass(frozen=True)
class Fit:
    """The result of a family's `fit`.

    Attributes:
        network: The trained network.
        findings: The output of `Findings.to_dict`, or empty.
        detail_names: The entry names of each table of `Network.details`.
        importances: Importance by marker. If not empty, it replaces the mean of the training cases' importances.
    """

    network: Network
    findings: dict[str, Any] = field(default_factory=dict)
    detail_names: dict[str, list[str]] = field(default_factory=dict)
    importances: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Family[Settings]:
    """A trainable method.

    Attributes:
        settings: A frozen dataclass whose fields all have defaults. Constraints from `annotated_types` on its fields
            are enforced when a user's overrides are parsed.
        network: The network class, used to restore a stored model.
        fit: Trains a network on one tube. Its only source of randomness is torch's default generator, which the
            caller seeds.
    """

    settings: type[Settings]
    network: type[Network]
    fit: Callable[[TrainingSet, Settings], Fit]
