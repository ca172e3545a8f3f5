"""Rendering of self-contained HTML pages from Jinja templates, with autoescaping."""

import base64
import hashlib
from collections.abc import Mapping
from functools import cache

import jinja2
from markupsafe import Markup

from cytoserve.reports.model.explanation import format_table_rows


def render_template(template_name: str, **context: object) -> str:
    """Render a file of `reports/templates` with the variables in `context`.

    Raises:
        jinja2.UndefinedError: The template reads a variable or an attribute that does not exist.
    """
    return _get_environment().get_template(template_name).render(context)


def encode_png_data_uri(png_content: bytes) -> str:
    """Return a `data:` URI that embeds a PNG image in a page."""
    return "data:image/png;base64," + base64.b64encode(png_content).decode()


def format_percent(fraction: float) -> str:
    """Format `fraction` as a percentage with 3 significant digits, or as `0%` below 1e-6."""
    return f"{100 * fraction:.3g}%" if fraction >= 1e-6 else "0%"


def format_approximate_percent(fraction: float) -> str:
    """Format an estimate as a percentage with 2 significant digits. A `fraction` below 1 never rounds to 100%."""
    if fraction >= 0.0995:
        return ">99%" if 0.995 <= fraction < 1 else f"{fraction:.0%}"
    return f"{100 * fraction:.2g}%" if fraction >= 1e-6 else "0%"


def format_number(value: float) -> str:
    """Format `value` with thousands separators: in full if it is an integer, otherwise to 6 significant digits."""
    return f"{value:,.0f}" if abs(value) >= 1000 and value == round(value) else f"{value:,.6g}"


def _escape_css_string(text: str) -> Markup:
    """Quote `text` with every character hex-escaped, so that none can terminate the string or the style element."""
    return Markup('"' + "".join(f"\\{ord(character):06x}" for character in text) + '"')


def _sort_by_magnitude(values: Mapping[str, float]) -> list[tuple[str, float]]:
    """Return the items of `values` in descending order of absolute value."""
    return sorted(values.items(), key=lambda item: -abs(item[1]))


def _is_none(value: object) -> bool:
    """Implement Jinja's `none` test, but raise on an undefined value, which the built-in test accepts."""
    if isinstance(value, jinja2.Undefined):
        value._fail_with_undefined_error()
    return value is None


@cache
def _read_script(file_name: str) -> Markup:
    environment = _get_environment()
    assert environment.loader is not None
    return Markup(environment.loader.get_source(environment, file_name)[0])


def _hash_script(file_name: str) -> str:
    """Return the hash source by which a page's Content Security Policy allows the inline script `file_name`."""
    digest = hashlib.sha256(_read_script(file_name).encode()).digest()
    return f"'sha256-{base64.b64encode(digest).decode()}'"


@cache
def _get_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("cytoserve.reports"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "format_percent": format_percent,
        "format_approximate_percent": format_approximate_percent,
        "format_number": format_number,
        "sort_by_magnitude": _sort_by_magnitude,
        "hash_script": _hash_script,
        "escape_css_string": _escape_css_string,
    }
    environment.globals |= {"read_script": _read_script, "format_table_rows": format_table_rows}
    environment.tests["none"] = _is_none
    return environment
