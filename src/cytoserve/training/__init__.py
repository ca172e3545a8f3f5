"""Folds, fitting, cross-validation and tuning."""
