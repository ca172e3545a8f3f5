"""The panel, and the steps that convert a sample's events to model inputs."""
