"""Runs a trained model on a case, and builds the result."""
