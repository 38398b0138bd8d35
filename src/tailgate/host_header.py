"""Any web site can point a name of its own at 127.0.0.1, so a loopback port checks `Host`."""

import re

from tailgate.config import Address

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+))(?::\d+)?")


def names_loopback(header: str) -> bool:
    """The port is not compared, since a forwarded one may differ."""
    host = _HOST.fullmatch(header.lower())
    return bool(host and Address(host[1] or host[2], 0).is_loopback)
