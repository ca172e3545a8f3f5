"""Drift measurements and quality flags."""
