"""Puts the parts together, for `create_app` and for the commands `serve`, `check` and `warm`.

It may use every package below `cli`. Only `process` touches what belongs to the whole process:
signals, logging, limits and the garbage collector.
"""
