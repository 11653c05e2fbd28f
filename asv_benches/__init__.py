"""Benchmarks: time and memory of verified calls, and their change between revisions.

Each line imports only from those before it:

    errors
    measurement/    the prepare-verify-time pipeline, and its timers, memory meters and workers
    formatting      measured values as text
    workloads       the named tasks
    baselines/      other libraries and naive loops, and the calibration of their sweep counts
    commands/       bench, recommend, gate and record, each with its stored format
    suites/         the benchmarks that asv discovers
"""
