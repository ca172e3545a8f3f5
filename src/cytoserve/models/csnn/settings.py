"""The settings of the CSNN variants. `models/csnn/README.md` lists the defaults that differ from the paper."""

from dataclasses import dataclass
from typing import Annotated, Literal

from annotated_types import Ge, Interval

from cytoserve.models.settings import LayerWidth, NonNegativeInt
from cytoserve.postprocessing.burden.limits import AssaySettings

type PositiveScale = Annotated[float, Interval(ge=1e-9, le=1e6)]
type NoiseDeviation = Annotated[float, Interval(ge=0, le=10)]


@dataclass(frozen=True)
class CsnnSettings:
    """The settings that all CSNN variants have."""

    hidden: tuple[LayerWidth, ...] = (16, 16)
    """The widths of the scorer's hidden layers."""
    link: Literal["logit", "linear"] = "logit"
    """Whether the input of the logistic head is the logit of the mean score, or the mean score itself."""
    density_cells: Annotated[int, Interval(ge=10, le=100_000)] = 2000
    """The number of cells per sample in the density estimates."""
    bandwidth: PositiveScale = 0.16
    """The Gaussian kernel's bandwidth in standard deviations. It is multiplied by the root of the marker count."""
    assumed_burden: Annotated[float, Interval(ge=1e-6, le=1)] = 0.05
    """The burden of every diseased sample in the density initialisation, if the cohort has no burdens."""
    steps: NonNegativeInt = 200
    learning_rate: PositiveScale = 0.003


@dataclass(frozen=True)
class ClassSettings(CsnnSettings):
    """The settings of `csnn-class`."""

    restarts: Annotated[int, Interval(ge=1, le=1000)] = 3
    initial_steps: NonNegativeInt = 300
    """The number of pretraining steps on the density initialisation. 0 disables it."""
    healthy_weight: PositiveScale = 1.0
    """The paper's lambda: the weight of a healthy sample's loss, relative to a diseased sample's."""
    shift: Annotated[float, Ge(0)] = 0.1
    """The standard deviation of a random offset per marker, sample and step."""


@dataclass(frozen=True)
class RegSettings(ClassSettings, AssaySettings):
    """The settings of `csnn-reg`."""

    steps: NonNegativeInt = 300
    learning_rate: PositiveScale = 0.01
    healthy_weight: PositiveScale = 10.0
    burden_power: Annotated[float, Interval(ge=0.05, le=1)] = 0.5
    """The exponent of the burdens in the squared error. At 1, as in the paper, large burdens dominate the loss."""


@dataclass(frozen=True)
class MrdSettings(CsnnSettings, AssaySettings):
    """The settings of `csnn-mrd`."""

    hidden: tuple[LayerWidth, ...] = (64, 64)
    steps: NonNegativeInt = 1200
    learning_rate: PositiveScale = 0.01
    rounds: Annotated[int, Interval(ge=1, le=100_000)] = 2
    """The number of rounds of pseudo-labelling."""
    normal_weight: Annotated[float, Interval(ge=1, le=100_000)] = 300.0
    """The total weight of the normal cells in the loss, relative to that of the pathological cells."""
    normal_noise: NoiseDeviation = 0.3
    """The standard deviation of the noise added to normal cells, which simulates donors outside the training set."""
    pathological_noise: NoiseDeviation = 0.15
    """The standard deviation of the noise added to pathological cells."""
    synthetic_fraction: Annotated[float, Interval(ge=0, le=1)] = 0.5
    """The fraction of the last round's pathological cells that are moved to a synthetic phenotype."""
    phenotype_noise: NoiseDeviation = 0.3
    """The standard deviation of the noise added to the centre of a synthetic phenotype."""
