"""Calibration of tube logits to class probabilities."""
