"""The Flow Cytometry Standard (FCS) file format."""
