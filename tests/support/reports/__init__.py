"""A browser, HTML parsing and reference computations for the tests of reports."""
