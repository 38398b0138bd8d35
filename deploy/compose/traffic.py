"""Three apps' chats, for a set time. Halfway, one starts to put the time into its system prompt.

`tailgate load` won't do here: its requests are kept out of the template and SLO metrics.
"""

import argparse
import asyncio
import json
import random
import time
from collections import Counter

from tailgate.net.client import Client, HttpError

GATEWAY = "http://127.0.0.1:8080"
APPS = ("support", "loans", "search")
USERS = 8


def chat(app, spoiled):
    system = f"You answer for the {app} team. Keep to its rules, and be brief. " * 100
    if spoiled and app == "support":
        system = f"It is {time.time():.3f}. {system}"
    question = f"What about case {random.getrandbits(32)}?"
    messages = [{"role": "system", "content": system}, {"role": "user", "content": question}]
    return {"model": "sim", "messages": messages, "stream": True, "max_tokens": 300}


async def user(http, seconds, outcomes):
    start = time.monotonic()
    while True:
        await asyncio.sleep(random.uniform(0, 2))
        if (elapsed := time.monotonic() - start) > seconds:
            return
        app = random.choice(APPS)
        body = json.dumps(chat(app, spoiled=elapsed > seconds / 2)).encode()
        headers = {"x-tailgate-app": app, "x-tailgate-template": app}
        try:
            async with asyncio.timeout(60):
                response = await http.fetch("POST", "/v1/chat/completions", body, headers)
            outcomes[response.status] += 1
        except (HttpError, TimeoutError):
            outcomes["no answer"] += 1


async def main(seconds):
    outcomes = Counter()
    async with Client(GATEWAY, headers={"content-type": "application/json"}) as http:
        await asyncio.gather(*(user(http, seconds, outcomes) for _ in range(USERS)))
    print(dict(outcomes))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, required=True)
    asyncio.run(main(parser.parse_args().seconds))
