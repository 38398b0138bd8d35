"""`tailgate ui`."""

import os
import signal
import socket
from dataclasses import asdict
from functools import partial
from typing import Annotated, Any

import typer

from tailgate.cli.filters import Filters
from tailgate.cli.flag_errors import reading_flag
from tailgate.cli.flag_groups import with_flag_groups
from tailgate.cli.store_flags import StoreFlags
from tailgate.config import Address, ConfigError, Settings, load_secrets
from tailgate.config.units import parse_address

_LAST_PAGES_S = 2


@with_flag_groups
def ui(
    *,
    listen: Annotated[str, typer.Option(metavar="HOST:PORT", help="Where.")] = "127.0.0.1:8090",
    token_env: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="The variable that holds the token. [default: admin_token_env]"
        ),
    ] = None,
    allow_unauthenticated: Annotated[
        bool, typer.Option("--allow-unauthenticated", help="Serve beyond loopback with no token.")
    ] = False,
    filters: Filters,
    source: StoreFlags,
) -> None:
    """Serve the report in a browser, with filters and search."""
    with reading_flag("--listen"):
        address = parse_address(listen)
    settings = source.settings
    token = _token(settings, token_env, address, allow_unauthenticated)
    filters.selection()  # refuses a bad one now, and not on each page

    from tailgate.cli.fingerprints import fingerprints_of
    from tailgate.gateway.listening import bind
    from tailgate.views.ui.access import Access
    from tailgate.views.ui.app import ui_app
    from tailgate.views.ui.pages import Pages

    pages = Pages(source.store, partial(fingerprints_of, source.each), settings)
    defaults = {name: value for name, value in asdict(filters).items() if value}
    site = ui_app(pages, Access(token, address.is_loopback), defaults)
    with bind(address, "listen") as listener:
        guard = "; it asks for the token" if token else ""
        url = f"http://{Address(*listener.getsockname()[:2])}"
        _serve(site, listener, f"tailgate ui shows {pages.store.name} at {url}{guard}")


def _token(
    settings: Settings, named: str | None, address: Address, open_to_all: bool
) -> bytes | None:
    variable = named or (None if open_to_all else settings.admin_token_env)
    if address.is_loopback and not named and not os.environ.get(variable or ""):
        return None  # the gateway's settings, read on a laptop that lacks its secrets
    if variable is None and not open_to_all:
        raise ConfigError(
            f"--listen {address} is not loopback, so others could read the records; pass "
            "--token-env NAME, or --allow-unauthenticated"
        )
    only_the_token = Settings().model_copy(update={"admin_token_env": variable})
    try:
        return load_secrets(only_the_token, os.environ).admin_token
    except ConfigError as error:
        said = str(error).replace("admin_token_env", "--token-env") if named else error
        raise ConfigError(said) from None


def _serve(site: Any, listener: socket.socket, announcement: str) -> None:
    import uvicorn

    server = uvicorn.Server(
        uvicorn.Config(
            site,
            lifespan="off",
            ws="none",
            log_level="error",
            access_log=False,  # queries hold users' names
            server_header=False,
            timeout_graceful_shutdown=_LAST_PAGES_S,
        )
    )
    for number in (signal.SIGINT, signal.SIGTERM):  # or uvicorn would die of the signal at its end
        signal.signal(number, server.handle_exit)
    print(announcement, flush=True)
    server.run([listener])
