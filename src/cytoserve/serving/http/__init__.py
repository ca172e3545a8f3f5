"""The HTTP layer: middleware, request parsing, routes and responses."""
