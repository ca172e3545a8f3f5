"""Reports and figures that describe a model."""
