"""The service's settings. Each field is read from the environment variable `CYTOSERVE_` plus its name in capitals."""

from pathlib import Path
from typing import Self

from pydantic import Field, PositiveFloat, PositiveInt, SecretStr, ValidationError, model_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from cytoserve.data.limits import MAX_EVENTS
from cytoserve.errors import InputError
from cytoserve.registry.location import get_home_directory

ENV_PREFIX = "CYTOSERVE_"


class Settings(BaseSettings):
    """The keys, directories and limits of one service process. Field names are released environment variables."""

    model_config = SettingsConfigDict(env_prefix=ENV_PREFIX, env_ignore_empty=True, allow_inf_nan=False)

    api_keys: SecretStr | None = None
    """Comma-separated entries of the form `CALLER:KEY` or `KEY`."""
    api_keys_file: Path | None = None
    """A file with one such entry per line. A change takes effect without a restart."""
    audit_dir: Path = Field(default_factory=lambda: get_home_directory() / "audit")
    cache_dir: Path = Field(default_factory=lambda: get_home_directory() / "cache")

    max_upload_mb: PositiveInt = 4096
    max_buffered_mb: PositiveInt = 4096
    """The total memory of all large requests: bodies, decoded data and exports."""
    max_events: PositiveInt = MAX_EVENTS
    """The total number of events in one request's samples."""
    max_in_flight: PositiveInt = 64
    """The number of small requests that are queued or running."""
    max_large_in_flight: PositiveInt = 16
    """The number of large requests, counted from the start of the upload."""
    upload_seconds: PositiveFloat = 600
    """The timeout of one complete upload, or of sending one response."""
    stall_seconds: PositiveFloat = 10
    """How many seconds a transfer may lag behind `MIN_BYTES_PER_SECOND`."""
    deadline_seconds: PositiveFloat = 120
    """The timeout from the end of the upload to the response."""

    max_models: PositiveInt = 16
    max_models_mb: PositiveInt = 1024
    refresh_seconds: PositiveFloat = 1
    shadow_alias: str = Field(default="challenger", pattern=r"^[\w-]{1,64}$")

    @model_validator(mode="after")
    def _check_upload_limit(self) -> Self:
        if self.max_upload_mb > self.max_buffered_mb:
            raise ValueError(
                f"{ENV_PREFIX}MAX_UPLOAD_MB ({self.max_upload_mb}) must not exceed "
                f"{ENV_PREFIX}MAX_BUFFERED_MB ({self.max_buffered_mb})"
            )
        return self


def read_settings() -> Settings:
    """Read the settings from the environment.

    Raises:
        InputError: A value is invalid. The message names each invalid variable.
    """
    try:
        return Settings()
    except ValidationError as error:
        messages = []
        for detail in error.errors():
            variable_prefix = "".join(f"{ENV_PREFIX}{field_name}: ".upper() for field_name in detail["loc"])
            messages.append(variable_prefix + detail["msg"].removeprefix("Value error, "))
        raise InputError("bad_option", f"Invalid service settings. {'. '.join(messages)}.") from None
