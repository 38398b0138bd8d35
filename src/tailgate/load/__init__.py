"""Load tests: workloads shaped like production, an open-loop sender, and what the results show.

A test is an experiment (`experiments`) that sends a workload (`workloads`, `traces`) to a `target`
through the `sender`, and sums up its `results`. The package is a client like any other: it calls
the target through `net`, and touches neither the gateway's insides nor a store.
"""
