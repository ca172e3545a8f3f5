"""The table of model variants. A family is imported on first use, because CPU serving has no torch."""

from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from cytoserve.errors import InputError

if TYPE_CHECKING:
    from cytoserve.models.card import Shape
    from cytoserve.models.contract import Family


class BurdenMode(Enum):
    """How a variant derives a burden. Except with `NONE`, a cell score is the probability of being pathological."""

    NONE = auto()
    UNCALIBRATED_MEAN = auto()
    """The mean cell score, with no limits. The manifest's burdens are ignored."""
    CALIBRATED_MEAN = auto()
    """The mean cell score, with limits. The manifest must have burdens."""
    CALIBRATED_COUNT = auto()
    """A corrected count of the cells above a threshold. Burdens and cell labels are used if the cohort has them."""


class VisitMode(Enum):
    """How a subject's visits are grouped into cases."""

    SEPARATE = auto()
    """Each visit is a case."""
    LONGITUDINAL = auto()
    """All of a subject's visits are one case."""
    AUTOMATIC = auto()
    """`LONGITUDINAL` if the cohort has a longitudinal design, and otherwise `SEPARATE`."""


class CellTypeMode(Enum):
    """How a variant uses a column of cell types."""

    IGNORED = auto()
    INPUT = auto()
    """As a model input, if the files have such a column."""
    EXPLANATION = auto()
    """For explanations alone, and only if the user names the column."""


@dataclass(frozen=True)
class Variant:
    """A named configuration of a family that can be trained and registered.

    Attributes:
        name: The value of `--model`.
        location: `module:attribute` of the variant's `Family`.
        burden_mode: Whether and how it estimates a burden. A variant with a burden has exactly two classes.
        visit_mode: Its default grouping of visits into cases.
        cell_type_mode: Its use of cell types.
        takes_visits: Whether its head accepts several visits. If not, a longitudinal cohort is fitted per visit.
        trains_on_gpu: Whether its `fit` works on the device that holds the training cells.
        flow_transform: The default transform for raw data from a digital flow cytometer.
    """

    name: str
    location: str
    burden_mode: BurdenMode = BurdenMode.NONE
    visit_mode: VisitMode = VisitMode.SEPARATE
    cell_type_mode: CellTypeMode = CellTypeMode.IGNORED
    takes_visits: bool = False
    trains_on_gpu: bool = False
    flow_transform: str = "arcsinh:150"

    @property
    def has_burden(self) -> bool:
        return self.burden_mode is not BurdenMode.NONE

    @property
    def family(self) -> Family[Any]:
        family: Family[Any] = resolve_name(self.location)
        return family

    def get_family(self, shape: Shape) -> Family[Any]:
        """Return the family, wrapped to read one visit at a time if `shape` has more visits than its head accepts."""
        if shape.visits == 1 or self.takes_visits:
            return self.family
        from cytoserve.models.nn.per_visit import wrap_per_visit

        return wrap_per_visit(self.family)


_csnn = partial(Variant, trains_on_gpu=True)
_terraflow = partial(Variant, flow_transform="logicle")
_cytogpnet = partial(
    Variant,
    visit_mode=VisitMode.LONGITUDINAL,
    cell_type_mode=CellTypeMode.EXPLANATION,
    takes_visits=True,
    trains_on_gpu=True,
)
_mil = partial(Variant, cell_type_mode=CellTypeMode.INPUT, trains_on_gpu=True)
_baseline = partial(Variant, takes_visits=True)
_typed_baseline = partial(_baseline, cell_type_mode=CellTypeMode.INPUT)

VARIANTS = {
    variant.name: variant
    for variant in [
        _csnn("csnn-class", "cytoserve.models.csnn.family:CSNN_CLASS", BurdenMode.UNCALIBRATED_MEAN),
        _csnn("csnn-reg", "cytoserve.models.csnn.family:CSNN_REG", BurdenMode.CALIBRATED_MEAN),
        _csnn("csnn-mrd", "cytoserve.models.csnn.mrd:CSNN_MRD", BurdenMode.CALIBRATED_COUNT),
        _terraflow("terraflow", "cytoserve.models.terraflow.family:TERRAFLOW"),
        _terraflow("terraflow-boolean", "cytoserve.models.terraflow.family:TERRAFLOW_BOOLEAN"),
        _cytogpnet("cytogpnet", "cytoserve.models.cytogpnet.family:CYTOGPNET"),
        _cytogpnet("cytogpnet-ae", "cytoserve.models.cytogpnet.family:CYTOGPNET_AE"),
        _mil("mil-ha", "cytoserve.models.mil.family:MIL_HA"),
        _mil("mil-cta", "cytoserve.models.mil.family:MIL_CTA"),
        _mil("mil-cell", "cytoserve.models.mil.family:MIL_CELL"),
        _mil("mil-mean", "cytoserve.models.mil.family:MIL_MEAN"),
        _baseline("means-lr", "cytoserve.models.baselines.family:MEANS_LR"),
        _baseline("means-rf", "cytoserve.models.baselines.family:MEANS_RF"),
        _baseline("quantiles-lr", "cytoserve.models.baselines.family:QUANTILES_LR"),
        _typed_baseline("proportions-lasso", "cytoserve.models.baselines.family:PROPORTIONS"),
        _baseline("cellcnn", "cytoserve.models.baselines.family:CELLCNN"),
        _baseline("deep-cellcnn", "cytoserve.models.baselines.family:DEEP_CELLCNN"),
        _baseline("deep-set", "cytoserve.models.baselines.family:DEEP_SET"),
        _typed_baseline("auto", "cytoserve.models.baselines.auto:AUTO", visit_mode=VisitMode.AUTOMATIC),
    ]
}
DEFAULT_COMPARISON = ("auto", "means-lr", "means-rf", "quantiles-lr", "proportions-lasso")


def find_variant(name: str) -> Variant:
    """Return the variant called `name`, in any letter case."""
    if not isinstance(name, str) or name.lower() not in VARIANTS:
        raise InputError("unknown_variant", f"there is no model variant {name}. Choose from {', '.join(VARIANTS)}.")
    return VARIANTS[name.lower()]
