"""Records as Prometheus metrics, OTLP spans and lines of the access log.

All three are made from the same `Record`, so they can't disagree. `metrics` counts into `series`
on the event loop. `exporters` sends `spans` and the log from threads.

The package sees only Records and fleet events. It may not touch `fleet`, `wire` or the store.
"""
