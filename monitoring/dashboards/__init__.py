"""Three dashboards, each of which answers one question from the top down.

`queries` writes their PromQL, `panels` draws it, and `board` lays the panels out below the open
incidents.
"""
