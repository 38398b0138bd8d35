"""HTTP on sockets: the ports of `tailgate serve`, and the client that calls other servers.

`client` is the way in for other packages. This package knows settings and bytes, and nothing of
pools, models or stores.
"""
