"""Rectangular gates that approximate a model's cell scores."""
