"""The flags of `tailgate watch`, and the ports that they open."""

import asyncio
import logging
import os
import signal
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

import typer

from tailgate.cli.analysis import UiFlags
from tailgate.cli.flags import Filters, Since, StoreFlags, Zone, reading_flag, with_flag_groups
from tailgate.config import ConfigError, Settings, load_secrets
from tailgate.config.units import Address, check_url, parse_address

if TYPE_CHECKING:
    from tailgate.watch.intake import Intake

log = logging.getLogger("tailgate")


@dataclass(frozen=True, kw_only=True)
class WatchFlags:
    no_ui: Annotated[bool, typer.Option("--no-ui", help="Serve nothing on --listen.")] = False
    metrics_listen: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="A port for /metrics alone. It asks for no token."),
    ] = None
    public_url: Annotated[
        str | None,
        typer.Option(metavar="URL", help="Of the UI, for the links in alerts. [default: --listen]"),
    ] = None
    webhook_env: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The variable with a webhook's URL, such as Slack's."),
    ] = None
    since: Since = None
    tz: Zone = None

    @property
    def webhook(self) -> str | None:
        if self.webhook_env is None:
            return None
        url = os.environ.get(self.webhook_env, "").strip()
        try:
            check_url(url, query_allowed=".*")
        except ValueError:
            # Neither is quoted: the URL is a secret, and may have been given in place of the name.
            raise ConfigError(
                "--webhook-env must name an environment variable that holds an http or https URL"
            ) from None
        return url


@dataclass(frozen=True, kw_only=True)
class OtlpFlags:
    otlp_grpc: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="Take vLLM's spans over gRPC, and store them."),
    ] = None
    otlp_http: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Take them over HTTP.")
    ] = None
    otlp_token_env: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The variable with the token that senders must show."),
    ] = None

    def intake(self, source: StoreFlags) -> "Intake | None":
        http = _address("--otlp-http", self.otlp_http)
        grpc = _address("--otlp-grpc", self.otlp_grpc)
        if not (http or grpc):
            return None
        from tailgate.watch.intake import Intake

        only_the_token = Settings().model_copy(update={"admin_token_env": self.otlp_token_env})
        try:
            token = load_secrets(only_the_token, os.environ).admin_token
        except ConfigError as error:
            raise ConfigError(str(error).replace("admin_token_env", "--otlp-token-env")) from None
        return Intake(source.store, http, grpc, token, source.settings)


def _address(flag: str, text: str | None) -> Address | None:
    with reading_flag(flag):
        return parse_address(text) if text else None


@with_flag_groups
def watch(*, source: StoreFlags, ui: UiFlags, flags: WatchFlags, otlp: OtlpFlags) -> None:
    """Diagnose the latest minutes again and again, and keep the incidents.

    It serves the UI and /metrics. --since and --tz are only what the pages open with. With
    --otlp-grpc or --otlp-http it needs no gateway, and scrapes the engines of --config.
    """
    from tailgate.runtime.process import own_log

    with own_log():
        asyncio.run(_watch(source, ui, flags, otlp))


async def _watch(source: StoreFlags, ui: UiFlags, flags: WatchFlags, otlp: OtlpFlags) -> None:
    from starlette.routing import Router

    from tailgate.views.web import serving
    from tailgate.watch.service import Service

    if flags.public_url:
        with reading_flag("--public-url"):
            check_url(flags.public_url)
    service = Service(source.store, source.settings, flags.webhook)
    async with AsyncExitStack() as ports:
        if intake := otlp.intake(source):
            service.registry.register(await ports.enter_async_context(intake))
        url = ""
        if not flags.no_ui:
            app = ui.app(source, Filters(since=flags.since, tz=flags.tz))
            app.router.routes += service.routes
            url = await ports.enter_async_context(serving(app, ui.address, "--listen"))
            log.info("the UI and /metrics are at %s", url)
        if address := _address("--metrics-listen", flags.metrics_listen):
            port = serving(Router(service.routes), address, "--metrics-listen")
            log.info("/metrics alone is at %s", await ports.enter_async_context(port))

        if not flags.public_url and (flags.no_ui or not ui.address.is_loopback):
            log.warning("without --public-url, alerts may have no link that people can open")
        log.info("watching %s", source.store.name)
        looking = asyncio.create_task(service.run(flags.public_url or url))
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, looking.cancel)
        await asyncio.wait([looking])
        if not looking.cancelled():
            looking.result()
