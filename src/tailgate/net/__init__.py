"""HTTP towards replicas. Bytes are pushed to a receiver as they are read."""
