"""How a family splits a case's logit among its cells, if it can do so exactly."""

from dataclasses import dataclass
from typing import ClassVar, Literal


@dataclass(frozen=True)
class AttentionAttribution:
    """The logit is an attention-weighted sum over cell types of attention-weighted sums over cells.

        logit_k = baseline_k + sum_t beta_t * sum_{i in t} a_i v_ik / sum_{i in t} a_i

    A network that declares this has a `GroupPool` over cell types. Its cell outputs are `a_i v_ik` for each logit k,
    one internal value, the unnormalised attention `a_i`, and the cell's type t. Its `details` include
    `ATTENTION_DETAIL` (beta, by cell type) and `BASELINE_DETAIL` (by logit).
    """

    ATTENTION_DETAIL: ClassVar[str] = "cell_type_attention"
    BASELINE_DETAIL: ClassVar[str] = "baseline"

    kind: Literal["attention"] = "attention"


type Attribution = AttentionAttribution
