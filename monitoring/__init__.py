"""The source of the alert rules, their page in the manual, and the Grafana dashboards.

`python -m monitoring` writes them all. Nothing here is installed, and nothing imports tailgate.
"""
