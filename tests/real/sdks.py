"""The same question in four dialects, asked through the official SDKs."""

import contextlib
import time
import uuid
from dataclasses import dataclass, field

import anthropic
import openai

from tests.real.engines import MODEL

DIALECTS = ("chat", "completions", "responses", "messages")
PROMPT = "Write a long story about a lighthouse keeper."


@dataclass
class Answer:
    """What the client saw. Answers are equal if their text and token counts are."""

    text: str = ""
    input_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None
    request_id: str = field(default_factory=lambda: uuid.uuid4().hex, compare=False)
    started: float = field(default_factory=time.monotonic, compare=False)
    arrivals_ms: list = field(default_factory=list, compare=False)

    def add(self, text):
        if text:
            self.text += text
            self.arrivals_ms.append((time.monotonic() - self.started) * 1000)


class Sdks(contextlib.AsyncExitStack):
    def __init__(self, url, **options):
        super().__init__()
        options |= {"api_key": "unused", "max_retries": 0, "timeout": 100}
        self.openai = openai.AsyncOpenAI(base_url=f"{url}/v1", **options)
        self.anthropic = anthropic.AsyncAnthropic(base_url=url, **options)
        self.push_async_callback(self.openai.close)
        self.push_async_callback(self.anthropic.close)

    async def ask(self, dialect, stream=True, prompt=PROMPT, tokens=8, into=None, **body):
        """`into` is an Answer to fill, for watching one that is still under way."""
        answer = into or Answer()
        common = {
            "model": MODEL,
            "stream": stream,
            "extra_body": {"temperature": 0, **body},
            "extra_headers": {"x-request-id": answer.request_id},
        }
        await getattr(self, f"_{dialect}")(answer, prompt, tokens, common)
        return answer

    async def _chat(self, answer, prompt, tokens, common):
        reply = await self.openai.chat.completions.create(
            messages=_messages(prompt), max_tokens=tokens, **_with_usage(common)
        )
        async for part in _parts(reply, common):
            for choice in part.choices:
                answer.add((choice.delta if common["stream"] else choice.message).content)
            _read_openai_usage(answer, part.usage)

    async def _completions(self, answer, prompt, tokens, common):
        reply = await self.openai.completions.create(
            prompt=f"{prompt} Once upon a", max_tokens=tokens, **_with_usage(common)
        )
        async for part in _parts(reply, common):
            for choice in part.choices:
                answer.add(choice.text)
            _read_openai_usage(answer, part.usage)

    async def _responses(self, answer, prompt, tokens, common):
        reply = await self.openai.responses.create(input=prompt, max_output_tokens=tokens, **common)
        if common["stream"]:
            async for event in _parts(reply, common):
                if event.type == "response.output_text.delta":
                    answer.add(event.delta)
                elif event.type in ("response.completed", "response.incomplete"):
                    _read_responses_usage(answer, event.response.usage)
        else:
            answer.add(reply.output_text)
            _read_responses_usage(answer, reply.usage)

    async def _messages(self, answer, prompt, tokens, common):
        request = {"messages": _messages(prompt), "max_tokens": tokens, **common}
        if request.pop("stream"):
            async with self.anthropic.messages.stream(**request) as events:
                async for text in events.text_stream:
                    answer.add(text)
                usage = (await events.get_final_message()).usage
        else:
            message = await self.anthropic.messages.create(**request)
            answer.add(message.content[0].text)
            usage = message.usage
        answer.cached_tokens = usage.cache_read_input_tokens
        elsewhere = (usage.cache_read_input_tokens or 0) + (usage.cache_creation_input_tokens or 0)
        answer.input_tokens = usage.input_tokens + elsewhere
        answer.output_tokens = usage.output_tokens


def _messages(prompt):
    return [{"role": "user", "content": prompt}]


def _with_usage(common):
    return common | ({"stream_options": {"include_usage": True}} if common["stream"] else {})


async def _parts(reply, common):
    if common["stream"]:
        async with reply:
            async for part in reply:
                yield part
    else:
        yield reply


def _read_openai_usage(answer, usage):
    if usage:
        answer.input_tokens, answer.output_tokens = usage.prompt_tokens, usage.completion_tokens
        answer.cached_tokens = getattr(usage.prompt_tokens_details, "cached_tokens", None)


def _read_responses_usage(answer, usage):
    answer.input_tokens, answer.output_tokens = usage.input_tokens, usage.output_tokens
    answer.cached_tokens = usage.input_tokens_details.cached_tokens
