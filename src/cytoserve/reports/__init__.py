"""HTML reports, figures and file exports of cases and models."""
