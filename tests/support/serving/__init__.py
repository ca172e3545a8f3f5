"""Servers, containers, load and identifiable data for the tests of the service."""
