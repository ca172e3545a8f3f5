"""Loading and caching of the served models."""
