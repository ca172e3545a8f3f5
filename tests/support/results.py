"""Comparison of results in their JSON form."""

import pytest


def flatten_json(value, path=""):
    """Return the leaves of nested dictionaries and lists by path, such as `/samples/0/events`."""
    if not isinstance(value, dict | list):
        return {path: value}
    leaves = {}
    for key, child in value.items() if isinstance(value, dict) else enumerate(value):
        leaves |= flatten_json(child, f"{path}/{key}")
    return leaves


def assert_json_close(actual, expected, tolerance=1e-4):
    """Assert that two JSON values are equal, comparing floats with an absolute and relative `tolerance`."""
    assert flatten_json(actual) == {
        path: pytest.approx(leaf, abs=tolerance, rel=tolerance) if isinstance(leaf, float) else leaf
        for path, leaf in flatten_json(expected).items()
    }
