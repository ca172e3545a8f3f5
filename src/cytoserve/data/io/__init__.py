"""Readers for sample files, spreadsheets and in-memory tables."""
