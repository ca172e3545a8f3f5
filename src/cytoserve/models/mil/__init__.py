"""Multiple-instance learning with hierarchical attention over cells and cell types."""
