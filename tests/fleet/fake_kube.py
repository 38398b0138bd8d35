"""A loopback stand-in for the API server, for the answers that a real one won't give on demand."""

import asyncio
import json
from dataclasses import dataclass
from urllib.parse import parse_qsl, urlsplit


def pod(name, address, node="node-1", uid=None, **conditions):
    return {
        "addresses": [address],
        "conditions": conditions,
        "nodeName": node,
        "zone": "zone-a",
        "targetRef": {"kind": "Pod", "name": name, "uid": uid or f"uid-{name}"},
    }


def endpoint_slice(*endpoints, name="llm-1", version="1", **fields):
    return {
        "metadata": {"name": name, "resourceVersion": version},
        "addressType": "IPv4",
        "ports": [{"name": "", "port": 8000, "protocol": "TCP"}],
        "endpoints": list(endpoints) or None,
        **fields,
    }


@dataclass
class Request:
    kind: str  # list, watch, pods or nodes
    path: str
    query: dict
    head: str


class FakeKube:
    def __init__(self):
        self.slices = [endpoint_slice(pod("a", "192.0.2.1"))]
        self.objects = {}  # pods and nodes by name
        self.answers = {}  # by kind of request: a status, a body, or "hang"
        self.requests = []
        self._events = asyncio.Queue()
        self._handlers = set()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._accept, "127.0.0.1", 0)
        self.url = f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        for handler in self._handlers:
            handler.cancel()
        await asyncio.gather(*self._handlers, return_exceptions=True)

    def asked(self, kind):
        return [request for request in self.requests if request.kind == kind]

    def send(self, kind, thing):
        self.send_bytes(json.dumps({"type": kind, "object": thing}).encode() + b"\n")

    def send_bytes(self, data):
        self._events.put_nowait(b"%x\r\n%s\r\n" % (len(data), data))

    def end_watch(self, *, cleanly=True):
        if cleanly:
            self.send_bytes(b"")
        self._events.put_nowait(None)

    def _accept(self, reader, writer):
        handler = asyncio.create_task(self._serve(reader, writer))
        handler.add_done_callback(lambda _: writer.close())
        self._handlers.add(handler)

    async def _serve(self, reader, writer):
        head = (await reader.readuntil(b"\r\n\r\n")).decode()
        url = urlsplit(head.split()[1])
        query = dict(parse_qsl(url.query))
        *_, parent, name = url.path.split("/")
        kind = parent if name != "endpointslices" else "watch" if "watch" in query else "list"
        self.requests.append(Request(kind, url.path, query, head))

        answer = self.answers.get(kind)
        if answer == "hang":
            await reader.read()
        elif answer is None and kind == "watch":
            await self._stream(reader, writer)
        else:
            answer = answer or self._usual_answer(kind, name)
            status, body = (answer, head.encode()) if isinstance(answer, int) else (200, answer)
            writer.write(
                b"HTTP/1.1 %d X\r\nconnection: close\r\ncontent-length: %d\r\n\r\n%s"
                % (status, len(body), body)
            )

    def _usual_answer(self, kind, name):
        if kind == "list":
            listing = {"metadata": {"resourceVersion": "10"}, "items": self.slices}
            return json.dumps(listing).encode()
        return json.dumps(self.objects[name]).encode() if name in self.objects else 404

    async def _stream(self, reader, writer):
        writer.write(b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n")
        while chunk := await self._events.get():
            writer.write(chunk)
            await writer.drain()
