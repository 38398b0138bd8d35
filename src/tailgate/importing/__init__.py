"""Other programs' files and spans, as records.

A file passes through the modules in this order. `tables` cuts it into rows, `formats` knows the
tools that write such rows, `columns` says which column holds which field, and `cells` reads the
values. `spans` does all of that for OpenTelemetry. `importer` checks the whole file, and is the
only module that touches the store.
"""
