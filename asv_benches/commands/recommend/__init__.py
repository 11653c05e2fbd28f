"""`sinkspec recommend`: ranks the installed backends on a user's own problem."""
