"""What prompts share, where they are cached and why one missed, from keyed fingerprints alone."""

from tailgate.prefix.lru import Lru
from tailgate.prefix.prompt import Prompt
from tailgate.prefix.reasons import Verdict
from tailgate.prefix.tracker import PrefixTracker, Visit

__all__ = ["Lru", "PrefixTracker", "Prompt", "Verdict", "Visit"]
