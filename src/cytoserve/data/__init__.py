"""Samples, channels, file readers and manifests."""
