"""End-to-end operations that both the Python API and the command line call."""
