"""What follows from a convention: its domain, its description and the equivalent call."""
