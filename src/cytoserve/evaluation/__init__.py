"""Metrics, model comparison, robustness studies and validation."""
