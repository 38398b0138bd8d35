"""`tailgate watch`: the diagnosis, made again every few seconds, and kept as incidents.

`watcher` reads the latest records and diagnoses them, `incidents` follows the findings from one
look to the next, and `service` runs that loop and tells Prometheus and the webhook. For fleets with
no gateway, `intake` makes records of the spans that `otlp` receives and the scrapes that `engines`
keeps. Nothing here is on a request's path.
"""
