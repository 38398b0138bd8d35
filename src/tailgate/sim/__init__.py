"""Simulated vLLM engines, in which slowness emerges from batching, memory and caching.

This package is the core, which does no I/O and runs on a virtual clock. `tailgate.sim.http`
serves the same engines on loopback in real time.
"""

from tailgate.sim.config import EngineConfig, Fault, ProviderConfig, SettingError
from tailgate.sim.engine import Engine, make_engines, render_metrics
from tailgate.sim.provider import Block, KeyedPrompt, MarkedPrompt, Provider
from tailgate.sim.request import ApiError, Prompt, Request, Truth
from tailgate.sim.scheduler import RankStats, Timer, VirtualClock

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
    "Timer",
    "Truth",
    "VirtualClock",
    "make_engines",
    "render_metrics",
]
