"""What each operation means: input rules, a float64 reference, gradients and error bounds."""

# Raised whenever a definition, a convention or a bound changes.
VERSION = "1.1"
