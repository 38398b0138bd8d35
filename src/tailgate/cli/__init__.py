"""The commands' flags.

A command reads and checks its flags, calls the package that does the work, and turns the outcome
into an exit code. It may import any other package, and none imports it.
"""
