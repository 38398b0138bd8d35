"""Simulated engines behind vLLM's HTTP API, on loopback and in real time."""

from tailgate.sim.http.replica import Replica, running_fleet

__all__ = ["Replica", "running_fleet"]
