"""What every request shares."""

import hmac
from collections.abc import Callable
from dataclasses import dataclass, field

from tailgate.config import Secrets, Settings
from tailgate.fleet.fleet import Fleet
from tailgate.gateway.headers import Identities, Pseudonyms
from tailgate.gateway.overload import LoopLag
from tailgate.gateway.request import BodyMemory, LargeBodies
from tailgate.gateway.upstreams import Upstreams
from tailgate.record import Record


@dataclass
class Services:
    name: str
    settings: Settings
    secrets: Secrets
    fleet: Fleet
    upstreams: Upstreams
    identities: Identities
    pseudonyms: Pseudonyms
    large_bodies: LargeBodies
    loop_lag: LoopLag
    local_token: bytes = field(repr=False)  # the admin token, unless the settings name one
    emit: Callable[[Record], None]
    settings_error: str | None = None  # why the last reload was refused
    body_memory: BodyMemory = field(default_factory=BodyMemory)

    def is_admin_token(self, given: bytes) -> bool:
        return hmac.compare_digest(given, self.secrets.admin_token or self.local_token)
