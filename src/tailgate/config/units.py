"""Durations, sizes, prices, addresses and URLs as people write them, and their field types."""

import ipaddress
import math
import re
from dataclasses import dataclass
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, ByteSize, PlainValidator, TypeAdapter

_SECONDS = {"": 1, "ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400, "w": 604800}
_DURATION = re.compile(r"(\d+(?:\.\d+)?|\.\d+)\s*([a-z]*)")
_ADDRESS = re.compile(r"(?:(?:\[([0-9a-fA-F:.]+)\]|([\w.-]*)):)?(\d{1,5})")
_LONGEST_S = 100 * 365 * 86400
_MOST_MONEY = 1e12
_HIGHEST_PORT = 65535

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+))(?::\d+)?")


class _ByteSize(ByteSize):
    """Takes Kubernetes' `Mi` too, and the whole text: pydantic alone reads `1,5GB` as 1 byte."""

    byte_sizes = ByteSize.byte_sizes | {"ki": 2**10, "mi": 2**20, "gi": 2**30}
    byte_string_pattern = ByteSize.byte_string_pattern + r"\s*$"


_read_size = TypeAdapter(_ByteSize).validate_python


def parse_duration(value: Any) -> float:
    """In seconds."""
    if type(value) in (int, float) and 0 <= value < math.inf:
        return float(min(value, _LONGEST_S))
    if isinstance(value, str) and value.strip().endswith("M"):
        raise ValueError(f"{value!r} could be minutes or months; write 6m or 180d")
    match = _DURATION.fullmatch(value.strip().lower()) if isinstance(value, str) else None
    if match is None or match[2] not in _SECONDS:
        raise ValueError(f"{value!r} is not a duration; write 500ms, 2s, 15m, 7d or plain seconds")
    return float(min(float(match[1]) * _SECONDS[match[2]], _LONGEST_S))


def parse_size(value: Any) -> int:
    """In bytes."""
    try:
        return int(_read_size(str(value)))
    except ValueError:
        problem = f"{value!r} is not a size; write 512KiB, 64MiB, 1GB or plain bytes"
        raise ValueError(problem) from None


def parse_amount(value: Any) -> float:
    """An amount of money, in any one currency."""
    text = value.strip(" $€£") if isinstance(value, str) else value
    try:
        amount = float(text)
    except (TypeError, ValueError, OverflowError):
        amount = math.nan
    if not 0 <= amount < _MOST_MONEY:
        raise ValueError(f"{value!r} is not a price; write 2.50, for a million tokens")
    return amount


def parse_target(value: Any) -> float:
    """A share of requests: 0.99, 99 or 99%."""
    text = str(value).strip()
    try:
        share = float(text.removesuffix("%"))
    except ValueError:
        share = math.nan
    if text.endswith("%") or share > 1:
        share = round(share / 100, 12)
    if not 0 < share < 1:
        raise ValueError(f"{value!r} is not a share above 0 and below 100%; write 0.99 or 99%")
    return share


def _above_zero(value: float) -> float:
    if value <= 0:
        raise ValueError("must be above zero")
    return value


def host_port(host: str, port: int | str) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    def __str__(self) -> str:
        return host_port(self.host, self.port)

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host.lower() == "localhost"


def parse_address(value: Any) -> Address:
    """A port alone is on loopback, and `:PORT` is on every interface."""
    if isinstance(value, Address):
        return value
    match = _ADDRESS.fullmatch(str(value).strip())
    if match is None or int(match[3]) > _HIGHEST_PORT:
        raise ValueError(f"{value!r} is not HOST:PORT; write 127.0.0.1:8080 or [::1]:8080")
    ipv6, host, port = match.groups()
    return Address(ipv6 or ("127.0.0.1" if host is None else host or "0.0.0.0"), int(port))


def names_loopback(header: str) -> bool:
    """Whether a Host header names this machine.

    Any web site can point a name of its own at 127.0.0.1, so a loopback port must check this. The
    port is not compared, since a forwarded one may differ.
    """
    host = _HOST.fullmatch(header.lower())
    return bool(host and Address(host[1] or host[2], 0).is_loopback)


def check_url(url: str, query_allowed: str = "") -> str:
    # The value is never quoted: a URL may hold a password.
    url = url.strip()
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or not re.fullmatch(r"[!-~]+", url):
        raise ValueError("is not an http:// or https:// URL; write http://127.0.0.1:8000")
    if "@" in parts.netloc or parts.fragment or not re.fullmatch(query_allowed, parts.query):
        raise ValueError("must hold no credentials or query; put a key in api_key_env")
    return url.rstrip("/")


def _check_replica_url(url: str) -> str:
    return check_url(url, r"(api-version=[\w.-]+)?")  # an Azure deployment needs it


def _check_variable_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise ValueError("must be the name of an environment variable, not its value")
    return name


def _check_name(name: str) -> str:
    if not re.fullmatch(r"[!-~]([ -~]{0,251}[!-~])?", name):
        raise ValueError("must be 1 to 253 printable ASCII characters, as it goes in a header")
    return name


Duration = Annotated[float, BeforeValidator(parse_duration)]
Timeout = Annotated[Duration, AfterValidator(_above_zero)]
Size = Annotated[int, BeforeValidator(parse_size), AfterValidator(_above_zero)]
Listen = Annotated[Address, PlainValidator(parse_address)]
Url = Annotated[str, AfterValidator(check_url)]
ReplicaUrl = Annotated[str, AfterValidator(_check_replica_url)]
VariableName = Annotated[str, AfterValidator(_check_variable_name)]
Name = Annotated[str, AfterValidator(_check_name)]
