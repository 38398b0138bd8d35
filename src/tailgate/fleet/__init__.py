"""The replicas behind the gateway: which there are, how they are, and which one gets a request.

`replica`, `signals`, `admission`, `routing` and `pool` decide. They do no I/O and are given the
time, so they run in a simulation as they do in the gateway. `discovery`, `kubernetes`, `monitor`
and `supervisor` watch the real servers, and `fleet` holds all the pools.

The package may use `net`, `prefix` and `config`. It sees no client's connection, writes no record
and imports no telemetry library.
"""
