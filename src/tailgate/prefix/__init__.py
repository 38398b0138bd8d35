"""What prompts share, where they are cached and why one missed, from keyed fingerprints alone.

`fingerprints` reduces a prompt to hashes, `index` remembers which replica was sent which, and
`miss_reasons` explains a miss from that. A pool uses them through its `PrefixTracker`.

The package keeps no text, does no I/O and reads no clock. It may use only `record`.
"""

from tailgate.prefix.fingerprints import Prompt
from tailgate.prefix.miss_reasons import Verdict
from tailgate.prefix.tracker import PrefixTracker, Visit

__all__ = ["PrefixTracker", "Prompt", "Verdict", "Visit"]
