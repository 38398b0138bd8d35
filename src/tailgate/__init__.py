"""A drop-in gateway for LLM serving that tells you why a request was slow.

To run it inside your own server, see `create_app`.
"""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# They are loaded when first used, so that a command pays only for what it needs.
_PUBLIC = {
    "create_app": "tailgate.runtime.wiring",
    "Settings": "tailgate.config",
    "ConfigError": "tailgate.errors",
}


def __getattr__(name: str) -> Any:
    if name not in _PUBLIC:
        raise AttributeError(f"module 'tailgate' has no attribute {name!r}")
    return getattr(import_module(_PUBLIC[name]), name)
