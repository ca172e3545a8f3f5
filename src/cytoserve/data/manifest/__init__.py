"""Manifests: the tables that assign sample files to subjects, cases and labels."""
