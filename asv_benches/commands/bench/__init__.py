"""`sinkspec bench`: sinkspec and the baselines on the named workloads, against the targets."""
