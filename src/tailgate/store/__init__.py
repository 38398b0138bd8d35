"""Records, fleet events and incidents, to and from SQLite and PostgreSQL.

Commands use `records.RecordStore`. A gateway writes through `sqlite.StoreWriter`, and
`forwarder.Forwarder` sends that on to PostgreSQL. Only `records` and `frames` load Polars, and
only `postgres` and `forwarder` load psycopg. The store knows nothing of requests or of the fleet.
"""
