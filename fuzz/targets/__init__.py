"""A target is a module with `seeds()` and `check(case)`, which raises if a property is broken."""

from importlib import import_module

NAMES = (
    *("sse", "json_array", "request", "large", "reader", "inflate"),
    *("answer", "transport", "lane", "metrics", "data_port"),
)


def load(name):
    return import_module(f"{__name__}.{name}")
