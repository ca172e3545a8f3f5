"""The AnnData (h5ad) file format."""
