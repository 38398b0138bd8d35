"""Records to metrics, spans and the access log."""
