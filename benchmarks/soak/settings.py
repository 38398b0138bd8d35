"""The gateway's settings: its defaults, but for timeouts short enough to pass many times."""

from benchmarks.soak.plans import MODEL, NARROW_MODEL, UNREACHABLE_MODEL

TIMEOUTS_S = {"first_token": 3, "idle": 3, "frozen": 1, "client": 1.5, "response": 8, "stall": 0.5}


def settings(records, main, narrow, unreachable):
    """Each of the last three maps replicas' names to their ports."""

    def pool(model, ports, **more):
        replicas = [{"name": name, "url": f"http://127.0.0.1:{ports[name]}"} for name in ports]
        return {"name": model, "models": [model], "engine": "vllm", "replicas": replicas, **more}

    return {
        "records": records,
        "timeouts": TIMEOUTS_S,
        "prices": {"*": {"input": 1, "output": 2}},
        "slos": {"interactive": {"ttft": "1s"}},
        "pools": [
            pool(MODEL, main),
            pool(NARROW_MODEL, narrow, routing={"max_concurrency": 1}),
            pool(UNREACHABLE_MODEL, unreachable, engine="provider"),  # so it is never probed
        ],
    }
