"""Blind trials of the diagnosis on real vLLM."""
