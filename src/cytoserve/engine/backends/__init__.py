"""Runtimes for a network: ONNX Runtime on a CPU, and torch on a GPU."""
