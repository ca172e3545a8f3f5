"""Network components that several families use."""
