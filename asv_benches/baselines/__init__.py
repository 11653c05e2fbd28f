"""The implementations that sinkspec is compared with.

catalog       which baselines exist for a task
libraries     POT, OTT and GeomLoss
naive_loops   hand-written Sinkhorn loops
calibration   each baseline's smallest sufficient sweep count
selection     which baselines are worth timing
"""
