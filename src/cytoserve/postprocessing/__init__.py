"""Steps applied to a network's outputs. Each has stored parameters, a `fitting` module and an apply step."""
