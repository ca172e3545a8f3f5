"""Validation of a registered model on independent labelled cases."""
