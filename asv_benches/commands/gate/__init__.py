"""`sinkspec gate`: compares two revisions in time, iteration count and error."""
