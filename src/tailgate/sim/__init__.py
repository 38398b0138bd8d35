"""Simulated vLLM engines, in which slowness emerges from batching, memory and caching.

The names here do no I/O and run on a virtual clock. `tailgate.sim.http` serves the same engines on
loopback in real time. The package imports nothing else of tailgate's, so it can't share a mistake
with the code that it tests.
"""

from tailgate.sim.config import EngineConfig, Fault, ProviderConfig, SettingError
from tailgate.sim.engine import Engine, Provider, make_engines, render_metrics
from tailgate.sim.request import ApiError, Block, KeyedPrompt, MarkedPrompt, Prompt, Request, Truth
from tailgate.sim.scheduler import RankStats, VirtualClock

__all__ = [
    "ApiError",
    "Block",
    "Engine",
    "EngineConfig",
    "Fault",
    "KeyedPrompt",
    "MarkedPrompt",
    "Prompt",
    "Provider",
    "ProviderConfig",
    "RankStats",
    "Request",
    "SettingError",
    "Truth",
    "VirtualClock",
    "make_engines",
    "render_metrics",
]
