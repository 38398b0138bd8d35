"""A drop-in gateway for LLM serving that tells you why a request was slow."""

__version__ = "0.1.0"
