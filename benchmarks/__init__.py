"""What tailgate costs and how often it is right: `python -m benchmarks NAME`.

A benchmark is a module with `add_arguments(parser)` and `run(options)`, which may be async. It
prints its figures and returns its targets. All start their programs through `processes`.
"""
