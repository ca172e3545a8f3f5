"""API key authentication. A service without keys accepts only loopback requests."""

import hashlib
import ipaddress
import logging
import re
import time

from starlette.requests import HTTPConnection

from cytoserve.errors import CytoserveError, InputError
from cytoserve.serving.settings import Settings

logger = logging.getLogger(__name__)

LOCAL_CALLER = "local"
KEY_FILE_RELOAD_SECONDS = 1.0
_KEY_ENTRY_PATTERN = re.compile(r"(?:(?P<caller>[\w.@-]{1,64}):)?(?P<key>[A-Za-z0-9._~+/=-]{16,512})")


class AuthenticationError(CytoserveError):
    """The request has no valid API key."""


class Authenticator:
    """Maps the keys in `settings.api_keys` and `settings.api_keys_file` to caller names.

    Raises:
        InputError: An entry is malformed, the file is unreadable, or keys are configured and there are none.
    """

    def __init__(self, settings: Settings) -> None:
        key_list = settings.api_keys.get_secret_value() if settings.api_keys else ""
        self._environment_keys = _parse_keys(key_list, "CYTOSERVE_API_KEYS")
        self._key_file = settings.api_keys_file
        self._file_keys = self._read_key_file()
        self._last_read_time = time.monotonic()
        self._requires_key = settings.api_keys is not None or self._key_file is not None
        if self._requires_key and not (self._environment_keys or self._file_keys):
            raise InputError("bad_option", f"{self._key_file or 'CYTOSERVE_API_KEYS'} contains no key. Add one.")

    def check_listen_address(self, host: str) -> None:
        """Raise the error `key_needed` if `host` is not loopback and no key is configured."""
        if not self._requires_key and not _is_loopback(host):
            raise InputError(
                "key_needed",
                f"Listening on {host} needs an API key. Set CYTOSERVE_API_KEYS or CYTOSERVE_API_KEYS_FILE, or listen "
                "on 127.0.0.1.",
            )

    def authenticate_request(self, request: HTTPConnection) -> str:
        """Return the caller's name for the audit record, or raise `AuthenticationError`."""
        if not self._requires_key:
            if _is_local_request(request):
                return LOCAL_CALLER
            raise AuthenticationError(
                "unauthorized", "The service has no API key, so it accepts only localhost requests. Configure a key."
            )
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        # Digests are compared, so that the comparison time reveals nothing about a key.
        digest = _hash_key(token.strip() if scheme.lower() == "bearer" else request.headers.get("x-api-key", ""))
        if caller := self._environment_keys.get(digest) or self._get_file_keys().get(digest):
            return caller
        raise AuthenticationError(
            "unauthorized", "The API key is missing or unknown. Send `Authorization: Bearer KEY`."
        )

    def _get_file_keys(self) -> dict[str, str]:
        if time.monotonic() - self._last_read_time > KEY_FILE_RELOAD_SECONDS:
            self._last_read_time = time.monotonic()
            try:
                self._file_keys = self._read_key_file()
            except InputError as error:
                # Fail closed: the edit that made the file invalid may have been intended to revoke a key.
                self._file_keys = {}
                logger.error("No key in the key file is accepted. %s", error)
        return self._file_keys

    def _read_key_file(self) -> dict[str, str]:
        if self._key_file is None:
            return {}
        try:
            return _parse_keys(self._key_file.read_text("utf-8-sig", "replace"), str(self._key_file))
        except OSError as error:
            raise InputError(
                "bad_option", f"{self._key_file}: the key file cannot be read ({error.strerror})."
            ) from None


def _parse_keys(text: str, source: str) -> dict[str, str]:
    """Return a mapping from key digest to caller name. `source` identifies `text` in error messages."""
    callers = {}
    uncommented_text = re.sub(r"(?m)^\s*#.*", "", text)
    for entry_number, entry in enumerate(re.findall(r"[^,\s]+", uncommented_text), 1):
        if not (match := _KEY_ENTRY_PATTERN.fullmatch(entry)):
            raise InputError(
                "bad_option",
                f"{source}: entry {entry_number} is not KEY or CALLER:KEY with a key of at least 16 letters and "
                "digits. Generate one with `openssl rand -hex 24`.",
            )
        digest = _hash_key(match["key"])
        callers[digest] = match["caller"] or f"key-{digest[:8]}"
    return callers


def _hash_key(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()


def _is_local_request(request: HTTPConnection) -> bool:
    """Return True if the socket and the Host header are loopback, and any Origin header equals Host.

    Any web page can make a browser call loopback, through DNS rebinding or a cross-origin request.
    """
    host = request.headers.get("host", "")
    is_same_origin = request.headers.get("origin", host).rpartition("//")[2] == host
    return is_same_origin and _is_loopback(request.scope["server"][0]) and _is_loopback(re.sub(r":\d+$", "", host))


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"
