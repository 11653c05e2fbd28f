"""Times a user's own function, verifies it, and detects results that come from a cache."""
