"""A gateway put together from its settings, and the process that it runs in."""
