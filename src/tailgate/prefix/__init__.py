"""What prompts share, where they are cached and why one missed, from keyed fingerprints alone."""

from tailgate.prefix.fingerprints import Lru, Prompt
from tailgate.prefix.miss_reasons import Verdict
from tailgate.prefix.tracker import PrefixTracker, Visit

__all__ = ["Lru", "PrefixTracker", "Prompt", "Verdict", "Visit"]
