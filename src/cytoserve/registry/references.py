"""Model references (`NAME`, `NAME@ALIAS` or `NAME/VERSION`), and the versions that they resolve to."""

import re
from dataclasses import dataclass, field

from cytoserve.errors import InputError

CHAMPION = "champion"
_NAME_PATTERN = r"\w[\w.-]{0,127}"


@dataclass(frozen=True)
class ModelReference:
    """A model name with either an alias or a version number."""

    name: str
    alias: str | None
    version: int | None

    @classmethod
    def parse(cls, text: str) -> ModelReference:
        """Parse `text`, in which `NAME` is short for `NAME@champion`, or raise the error `bad_reference`."""
        if not isinstance(text, str):
            raise InputError(
                "bad_reference",
                f"A model reference must be a string NAME, NAME@ALIAS or NAME/VERSION, not {type(text).__name__}.",
            )
        match = re.fullmatch(rf"({_NAME_PATTERN})(?:@([\w-]{{1,64}})|/([0-9]{{1,9}}))?", text)
        if match is None:
            raise InputError("bad_reference", "A model reference must be NAME, NAME@ALIAS or NAME/VERSION.")
        name, alias, version = match.groups()
        return cls(name, None, int(version)) if version else cls(name, alias or CHAMPION, None)

    def __str__(self) -> str:
        return f"{self.name}@{self.alias}" if self.version is None else f"{self.name}/{self.version}"


@dataclass(frozen=True)
class ModelVersion:
    """One registered version. The field names are keys in the registry index and the service's disk cache.

    Attributes:
        created: MLflow's creation timestamp in milliseconds. It distinguishes versions with the same number under a
            name that was deleted and registered again.
        validated_lod: The limit of detection from its last validation, which is 1 if no dilution was detected reliably.
            It can change, and is not part of the version's identity.
    """

    name: str
    version: int
    created: int
    validated_lod: float | None = field(default=None, compare=False)

    def __str__(self) -> str:
        return f"{self.name}/{self.version}"


def check_model_name(name: str) -> None:
    """Raise the error `bad_reference` if `name` is not a valid model name."""
    if not isinstance(name, str):
        raise InputError("bad_reference", f"A model name must be a string, not {type(name).__name__}.")
    if not re.fullmatch(_NAME_PATTERN, name):
        raise InputError("bad_reference", f"'{name}' is not a valid model name. Use letters, digits, '-', '_' and '.'.")
