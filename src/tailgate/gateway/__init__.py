"""The relay: one request's way from a client to a replica and back, and into its Record.

Read `phases` first, and then follow a request:

    app          takes it from the ASGI server, with a `client` to answer to
    exchange     owns it from there to its record
    request      reads its body, and `destination` checks it and finds its pool
    dispatch     gets it a slot at a replica, and decides on retries
    attempt      is one call to a replica: `upstreams` builds it, and `headers` filters what passes
    response     cuts what comes back into events, which `timing` times
    recording    turns all of that into one Record

What all requests share is `Services`, in `upstreams`.

It may use `fleet`, `prefix`, `wire` and `net`. It knows no store and no telemetry library.
"""
