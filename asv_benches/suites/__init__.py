"""The benchmarks that asv discovers. It imports this directory alone, under the name `suites`.

asv keys its history on the module, class and method names here, on the parameter names and
values, and on `version`. Changing any of them starts a new series.
"""
