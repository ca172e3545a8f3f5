"""Cohort loading, validation and panel planning."""
