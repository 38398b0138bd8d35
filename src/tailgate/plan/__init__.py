"""What a change to a fleet would do, found by replaying its records on simulated engines.

`period` chooses the records, and `traffic` turns them back into calls. `calibration` finds the
engine that explains their times. `replay` sends the calls through a `virtual_fleet` of such
engines, `planner` decides which replays answer the question, and `doubts` says how far to trust it.
"""
