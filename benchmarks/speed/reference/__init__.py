"""The reference ("stock") implementation of prediction with standard libraries, behind each interface."""
