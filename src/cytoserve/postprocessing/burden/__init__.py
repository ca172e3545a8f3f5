"""Burden estimates and their limits."""
