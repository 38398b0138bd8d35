"""A report without what rests on when the requests came."""

from dataclasses import replace

from tailgate.diagnosis.made_up_times import NO_TIMESTAMPS, is_made_up, timeless
from tailgate.diagnosis.sections.cache import Cache
from tailgate.diagnosis.sections.model import ModelSection
from tailgate.views.report.contents import Report


def without_times(report: Report) -> Report:
    mixed = report.until and not is_made_up(report.until)
    way_out = replace(NO_TIMESTAMPS, turn_on="Leave that log out with --since 1972-01-01.")
    return replace(
        report,
        times_made_up=True,
        since=None,
        until=None,
        findings=[timeless(finding) for finding in report.findings],
        blind_spots=[way_out if mixed else NO_TIMESTAMPS, *report.blind_spots],
        models=[_model(model) for model in report.models],
        timeline=None,
        timeouts=None,
        cache=report.cache and _cache(report.cache),
    )


def _model(model: ModelSection) -> ModelSection:
    if model.details is None:
        return model
    replicas = [replace(row, output_tokens_per_s=None) for row in model.details.replicas]
    return replace(model, details=replace(model.details, replicas=replicas, change=None))


def _cache(cache: Cache) -> Cache:
    templates = [replace(one, first_seen=None, drop=None, series=[]) for one in cache.templates]
    return replace(cache, templates=templates)
