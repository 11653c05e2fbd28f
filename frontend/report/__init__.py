"""The report: one self-contained page, built from stored check, bench and plans records."""
