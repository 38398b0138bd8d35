"""The loop that `watch` runs, and how its incidents get out: as metrics, and to a webhook."""

import asyncio
import json
import logging
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from msgspec.structs import replace
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from tailgate.config import Settings
from tailgate.diagnosis import policy
from tailgate.diagnosis.attribution import CAUSES
from tailgate.errors import StoreError
from tailgate.net.client import Client, HttpError
from tailgate.net.transport import Origin, proxy_for
from tailgate.record import Incident
from tailgate.report.hours import digest_finished_hours
from tailgate.store.records import RecordStore
from tailgate.views.web import healthy
from tailgate.watch.incidents import minute_in_words
from tailgate.watch.watcher import Watcher

LOOK_EVERY_S = 10.0
OLDEST_NEWS = timedelta(hours=6)  # a webhook that fails is tried again for so long

_DIGEST_EVERY_S = 300.0
_WEBHOOK_TIMEOUT_S = 5.0
_SYSTEM_CAUSES = [name for name, cause in CAUSES.items() if cause.stage != "workload"]

log = logging.getLogger("tailgate")


class Service:
    def __init__(self, store: RecordStore, settings: Settings, webhook: str | None = None) -> None:
        self.registry = CollectorRegistry()
        self.routes = [Route("/metrics", self._metrics), Route("/healthz", healthy)]
        self._store, self._settings = store, settings
        self._ui_url, self._webhook = "", webhook
        self._watcher = Watcher(store)
        self._lost_s: dict[str, dict[str, float]] = {}  # by model, then by cause
        self._counted_s: dict[str, float] = {}  # by open incident
        self._last_success = 0.0
        self._troubles: dict[str, str | None] = {}
        self.registry.register(self)

    async def run(self, ui_url: str) -> None:
        """Until it is cancelled. No failure of the store or of one look ends it."""
        self._ui_url = ui_url.rstrip("/")
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._look_again_and_again())
                tasks.create_task(self._digest_hours())
        finally:
            with suppress(StoreError):  # the lease also runs out by itself
                await asyncio.to_thread(self._watcher.stop)

    async def _look_again_and_again(self) -> None:
        while True:
            began = time.monotonic()
            trouble = None
            try:
                await self.look()
            except StoreError as error:
                trouble = str(error)
            except Exception:
                log.exception("a look at the records failed")
            self._say("the store", trouble)
            if trouble or not self._watcher.is_behind:
                await asyncio.sleep(max(LOOK_EVERY_S / 2, began + LOOK_EVERY_S - time.monotonic()))

    async def look(self) -> None:
        now, watcher = datetime.now(UTC), self._watcher
        for before, incident in await asyncio.to_thread(watcher.look, now):
            self._note(before, incident)
        for model in watcher.models:
            self._lost_by_cause(model)
        self._last_success = time.time()
        if watcher.has_lease:  # or a mistyped --records would look like a healthy fleet
            self._say("the records", None if watcher.models else "there are no recent ones")
        if watcher.has_lease and self._webhook:
            await self._announce(self._webhook, now)

    def _note(self, before: Incident | None, incident: Incident) -> None:
        # A later look may put the loss lower, but a counter only rises.
        counted = self._counted_s.get(incident.incident_id, before.lost_s if before else 0.0)
        self._lost_by_cause(incident.model)[incident.cause] += max(0, incident.lost_s - counted)
        self._counted_s[incident.incident_id] = max(counted, incident.lost_s)
        if incident.closed_at:
            del self._counted_s[incident.incident_id]
            log.info("incident %s closed", incident.incident_id)
        elif before is None or before.closed_at or before.cause != incident.cause:
            log.info("incident %s: %s: %r", incident.incident_id, incident.cause, incident.summary)

    def _lost_by_cause(self, model: str | None) -> dict[str, float]:
        """Its series start at 0, or Prometheus would miss their first rise."""
        name = model or ""
        if name not in self._lost_s and len(self._lost_s) >= policy.MOST_MODELS:
            name = "other"
        return self._lost_s.setdefault(name, dict.fromkeys(_SYSTEM_CAUSES, 0.0))

    async def _announce(self, url: str, now: datetime) -> None:
        for incident in sorted(self._watcher.incidents, key=lambda each: each.opened_at):
            state = "closed" if incident.closed_at else "opened"
            if incident.announced == state or now - (incident.closed_at or now) > OLDEST_NEWS:
                continue
            trouble = await _post(url, self._news(incident))
            self._say("the webhook", trouble)
            if trouble:
                return
            await asyncio.to_thread(self._watcher.save, [replace(incident, announced=state)])

    def _news(self, incident: Incident) -> str:
        title = f"tailgate: {incident.cause} since {minute_in_words(incident.began)}"
        if incident.closed_at:
            title += f" ended at {minute_in_words(incident.ended or incident.closed_at)}"
        link = self._link(incident)
        if incident.closed_at and incident.announced:
            return f"{title}. {link}"
        # Or someone would paste an alias into routing.exclude.
        aliases = "Any names here are aliases, and the UI has the real ones."
        return f"{title}. {incident.nameless} {aliases} {link}"

    def _link(self, incident: Incident) -> str:
        return self._ui_url and f"{self._ui_url}/incidents/{incident.incident_id}"

    async def _digest_hours(self) -> None:
        """So that a report on a long period finds its hours done."""
        while True:
            await asyncio.sleep(_DIGEST_EVERY_S)
            try:
                while self._watcher.has_lease and await asyncio.to_thread(self._digest_an_hour):
                    await asyncio.sleep(LOOK_EVERY_S)
            except StoreError:
                pass  # the looks report it
            except Exception:
                log.exception("summing up an hour failed")

    def _digest_an_hour(self) -> bool:
        return digest_finished_hours(self._store, datetime.now(UTC), 1, self._settings) > 0

    def _say(self, part: str, trouble: str | None) -> None:
        """Once for each change, and not at every look."""
        if trouble != self._troubles.get(part):
            self._troubles[part] = trouble
            log.warning("%s: %s", part, f"{trouble}; trying again" if trouble else "works again")

    async def _metrics(self, _: Request) -> Response:
        return Response(generate_latest(self.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    def collect(self) -> Iterator[Metric]:
        place = ("cause", "model", "replica", "app")
        words = ("incident", "summary", "fix", "gain", "since", "link")
        is_open = GaugeMetricFamily("tailgate_incident", "1 while it is open.", labels=place)
        info = GaugeMetricFamily(
            "tailgate_incident_info", "An open incident, for its alert.", labels=(*place, *words)
        )
        series = {
            (each.cause, each.model or "", each.alert["replica"], each.alert["app"]): each
            for each in self._watcher.incidents
            if each.closed_at is None
        }
        for labels, each in series.items():
            texts = each.alert | {"incident": each.incident_id, "link": self._link(each)}
            is_open.add_metric(labels, 1)
            info.add_metric((*labels, *(texts[name] for name in words)), 1)
        lost = CounterMetricFamily(
            "tailgate_lost_seconds", "Requests' time lost in incidents.", labels=("cause", "model")
        )
        for model, by_cause in list(self._lost_s.items()):
            for cause, seconds in list(by_cause.items()):
                lost.add_metric((cause, model), seconds)
        yield from (is_open, info, lost)
        yield GaugeMetricFamily(
            "tailgate_watch_last_success_timestamp_seconds",
            "When the records were last looked at.",
            self._last_success,
        )


async def _post(url: str, text: str) -> str | None:
    """What went wrong, if anything, and without the URL: it is a secret."""
    escaped = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")  # as Slack asks
    body, kind = json.dumps({"text": escaped}).encode(), {"content-type": "application/json"}
    try:
        client = Client(url, proxy=proxy_for(Origin.parse(url), os.environ))
        async with client, asyncio.timeout(_WEBHOOK_TIMEOUT_S):
            response = await client.fetch("POST", url, body, kind)
    except HttpError as error:
        return str(error.reason)
    except TimeoutError:
        return f"no answer within {_WEBHOOK_TIMEOUT_S:.0f} s"
    return None if response.status < 300 else f"it answered {response.status}"
