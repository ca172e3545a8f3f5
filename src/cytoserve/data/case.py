"""A case: the samples and covariates that get one prediction."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from cytoserve.data.sample import Aliases, Sample


@dataclass(frozen=True)
class CaseSample:
    """A sample with its tube and visit. Each is None if the case has only one."""

    sample: Sample
    tube: str | None = None
    visit: str | None = None

    @classmethod
    def from_label(cls, sample: Sample, label: str) -> CaseSample:
        """Parse the tube and the visit from `label`, which is `TUBE`, `TUBE@VISIT`, `@VISIT` or empty."""
        tube, _, visit = label.partition("@")
        return cls(sample, tube.strip() or None, visit.strip() or None)


@dataclass(frozen=True)
class Case:
    """One subject's tubes at one visit, or at all visits for a longitudinal model, with covariates by name."""

    samples: Sequence[CaseSample]
    id: str | None = None
    covariates: Mapping[str, object] = field(default_factory=dict)
    diagnostic: Sequence[CaseSample] = ()
    """The patient's own samples from diagnosis, at most one for each tube, as the reference for the burden."""

    def add_aliases(self, aliases: Aliases) -> Case:
        """Return the case with `Sample.add_aliases` applied to every sample."""
        samples, diagnostic = (
            [replace(item, sample=item.sample.add_aliases(aliases)) for item in items]
            for items in (self.samples, self.diagnostic)
        )
        return replace(self, samples=samples, diagnostic=diagnostic)
