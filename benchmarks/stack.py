"""Replaying replicas, the routes to them, and a scraper."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.peers import PEERS
from benchmarks.processes import HOST, Processes
from benchmarks.routes import DIRECT, Gateway, Route

REPLICAS = 4
_SCRAPE_EVERY_S = 1


class Stack(Processes):
    """Fresh processes."""

    def replay(self, ttft_ms, tpot_ms, replicas=REPLICAS, in_step=False):
        """Starts replicas whose pace no load changes, and returns their URLs."""
        engine = self.start(
            *("engine", sys.executable, "-m", "benchmarks.replay_engine", "--replicas", replicas),
            *("--ttft-ms", ttft_ms, "--tpot-ms", tpot_ms, *["--in-step"] * in_step),
            cwd=Path(__file__).parents[1],
        )
        return [f"http://{HOST}:{port}" for port in engine.wait_for_log(r"port (\d+)\n", replicas)]

    def route(self, name, urls, **gateway_options):
        if name == DIRECT:
            return Route(name, None, int(urls[0].rpartition(":")[2]))
        if name in PEERS:
            return Route(name, *PEERS[name](self, urls))
        gateway = Gateway(self, urls, **gateway_options)
        gateway.wait_for_signals()
        return gateway

    def keep_scraping(self, *routes):
        """Until the stack closes, which then fails if a scrape did."""
        closing = threading.Event()

        def scrape():
            while not closing.wait(_SCRAPE_EVERY_S):
                for route in routes:
                    if route.metrics_port:
                        route.scrape()

        self.callback(self.enter_context(ThreadPoolExecutor(1)).submit(scrape).result)
        self.callback(closing.set)
