"""Trials of the diagnosis and of `watch` on real vLLM. `command` runs them."""
