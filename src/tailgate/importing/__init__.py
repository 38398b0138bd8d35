"""Logs, exports and spans as records.

`files` opens a file and `delimited`, `json_rows` and `spans` cut it into rows. `columns` says which
column is which field, `cells` reads the values, and `log` checks the whole file before `adding`
stores any of it.
"""
