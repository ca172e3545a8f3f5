"""The exceptions that a user can cause or correct. Codes are stable; messages name the cause and the remedy."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from enum import Enum, auto


class CytoserveError(Exception):
    """Base class of every error that cytoserve reports to a user.

    Attributes:
        code: A stable identifier for programs, such as `missing_markers`.
        message: The cause and the remedy, for people. The wording can change between releases.
    """

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return self.message

    def to_dict(self) -> dict[str, dict[str, str]]:
        """Return the JSON form that the command line and the service use."""
        return {"error": {"code": self.code, "message": self.message}}


class InputError(CytoserveError):
    """A file, manifest, option or request is invalid."""


class LimitError(InputError):
    """The input exceeds a documented limit."""


class NotFoundError(InputError):
    """The registry has no such model."""


class UnavailableError(CytoserveError):
    """The input is valid, but the registry, a stored model or the device cannot be used."""


@contextmanager
def prefix_errors(source: str) -> Iterator[None]:
    """Prefix the message of any `CytoserveError` raised in the block with `source`, such as a file name."""
    try:
        yield
    except CytoserveError as error:
        if not error.message.startswith(f"{source}: "):
            error.message = f"{source}: {error.message}"
            error.args = (error.code, error.message)
        raise


def raise_if_errors(code: str, heading: str, messages: Sequence[str]) -> None:
    """Raise one `InputError` that lists the distinct `messages` under `heading`, unless there are none.

    `{errors}` in `heading` is replaced by their number, as in `3 errors`.
    """
    if distinct_messages := list(dict.fromkeys(messages)):
        count = f"{len(distinct_messages):,} error{'s' * (len(distinct_messages) > 1)}"
        raise InputError(code, "\n  - ".join([heading.replace("{errors}", count), *distinct_messages]))


class Interface(Enum):
    """The interface through which a user called cytoserve. It decides how a remedy is worded."""

    PYTHON = auto()
    CLI = auto()
    HTTP = auto()
    MLFLOW = auto()


_INTERFACE = ContextVar("interface", default=Interface.PYTHON)


def get_interface() -> Interface:
    """Return the interface set by the innermost `use_interface`, or `PYTHON`."""
    return _INTERFACE.get()


@contextmanager
def use_interface(interface: Interface) -> Iterator[None]:
    """Word the remedies of errors raised in the block for `interface`. Other threads do not inherit it."""
    token = _INTERFACE.set(interface)
    try:
        yield
    finally:
        _INTERFACE.reset(token)


def format_option(name: str, value: object = None) -> str:
    """Spell an option as the current interface's user types it.

    Args:
        name: The option's Python name, such as `burden_unit`.
        value: The value to show, `True` for a switch, or `None` for the name alone.

    Returns:
        For example `--burden-unit percent`, `burden_unit="percent"` or `burden_unit=percent`.
    """
    match get_interface():
        case Interface.CLI:
            flag = f"--{name.replace('_', '-')}"
            return flag if value is None or value is True else f"{flag} {value}"
        case _ if value is None:
            return f"`{name}`"
        case Interface.PYTHON:
            return f'{name}="{value}"' if isinstance(value, str) else f"{name}={value}"
        case _:
            return f"{name}={'true' if value is True else value}"


def select_remedy(*, python: str, cli: str, http: str, mlflow: str | None = None) -> str:
    """Return the remedy for the current interface. `mlflow` defaults to `python`."""
    remedies = {Interface.CLI: cli, Interface.HTTP: http, Interface.MLFLOW: mlflow}
    return remedies.get(get_interface()) or python
