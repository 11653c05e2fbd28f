"""`sinkspec record`: adds commits to the asv history."""
