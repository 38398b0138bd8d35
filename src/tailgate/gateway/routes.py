"""Which paths a pool forwards. They are listed, so an engine's new control route stays shut.

A pool under `observe` stands in for a Service, so it shuts only what is known to control an engine.
"""

import re
from enum import Enum
from fnmatch import fnmatchcase

from tailgate.config import PoolSettings

_NAME = r"[^/]+"
_OPENAI = r"(/openai|/v1beta/openai)?(/v1)?"
_GOOGLE = rf"/v1(alpha|beta1?)?(/projects/{_NAME}/locations/{_NAME})?"
_INFERENCE = re.compile(
    "|".join(
        (
            rf"({_OPENAI}|/openai/deployments/{_NAME}|{_GOOGLE}/endpoints/{_NAME})"
            r"/(chat/completions|completions|embeddings|responses(/input_tokens|/compact)?"
            r"|audio/(speech|transcriptions|translations)|images/(generations|edits|variations)"
            r"|moderations|decisions)",
            r"(/anthropic)?/v1/messages(/count_tokens)?",
            rf"{_GOOGLE}(/publishers/{_NAME})?/(models|tunedModels|endpoints)/[^/:]+"
            r":(generateContent|streamGenerateContent|rawPredict|streamRawPredict|predict"
            r"|countTokens|embedContent|batchEmbedContents)",
            r"(/v1|/v2)?/(rerank|score|classify|pooling|tokenize|detokenize)",
            r"/v2/embed|/cohere/v2/chat|/generative_scoring",
        )
    )
)
# Matched by the pattern above too, at several times the cost.
_USUAL = ("/v1/chat/completions", "/v1/completions", "/v1/embeddings")
_MODEL_LIST = re.compile(rf"({_OPENAI}|{_GOOGLE})/models(/.+)?")
_REST_OF_API = re.compile(
    r"(/openai|/anthropic|/upload)?/(v1|v1beta)/(assistants|audio|batches|cachedContents"
    r"|chat/completions|containers|conversations|evals|files|fine_tuning|images|messages|responses"
    r"|skills|threads|uploads|vector_stores|videos)(/.*)?|/version"
)
# The words that vLLM, SGLang and llama.cpp name their control routes with. Words, and not whole
# paths, because each release adds routes of the same families.
_CONTROL_WORDS = (
    "sleep|wake|pause|resume|continue|abort|shutdown|freeze|slow|switch|scale|fault_tolerance",
    "reset|flush|clear|release|hicache|slots|corpus|corpora",  # caches, and the prompts in them
    "weights?|lora|adapters?|unload|remote_instance",
    "rpc|set|configure|profile|dump|dumper|expert|tools|proxy",
    "server_info",  # it can show the engine's keys and environment
)
_CONTROL = re.compile(rf"[/_-]({'|'.join(_CONTROL_WORDS)})(?![a-z])")
_CONTROL_UNLESS_READ = re.compile(r"/(props|models)(?![a-z])")
# Servers disagree on what these mean, so the path that was checked might not be the one served.
_AMBIGUOUS = re.compile(r"(^|/)\.\.?(;[^/]*)?(/|$)|[\\?#\x00-\x1f]")
# One would make a tunnel of the connection, and the other can echo the pool's key.
NEVER_FORWARDED = ("CONNECT", "TRACE")


class Route(Enum):
    INFERENCE = "inference"
    MODEL_LIST = "model_list"
    REST_OF_API = "rest_of_api"
    CONTROL = "control"
    UNKNOWN = "unknown"
    AMBIGUOUS = "ambiguous"


def classify(method: str, path: str) -> Route:
    """`path` has its percent escapes decoded."""
    if method == "POST" and path in _USUAL:
        return Route.INFERENCE
    if _AMBIGUOUS.search(path) or not path.startswith("/"):
        return Route.AMBIGUOUS
    path = path.removesuffix("/")
    if method in ("POST", "OPTIONS") and _INFERENCE.fullmatch(path):
        return Route.INFERENCE
    if method in ("GET", "HEAD", "OPTIONS") and _MODEL_LIST.fullmatch(path):
        return Route.MODEL_LIST
    if method in NEVER_FORWARDED:
        return Route.AMBIGUOUS
    if _REST_OF_API.fullmatch(path):
        return Route.REST_OF_API
    path, reads = path.lower(), method in ("GET", "HEAD", "OPTIONS")
    controls = _CONTROL.search(path) or (not reads and _CONTROL_UNLESS_READ.search(path))
    return Route.CONTROL if controls else Route.UNKNOWN


def forwards(pool: PoolSettings, route: Route, path: str) -> bool:
    if route is Route.INFERENCE or route is Route.MODEL_LIST:
        return True
    passes = route is Route.REST_OF_API or (route is Route.UNKNOWN and pool.observe)
    if passes and not pool.key_source:
        return True
    return route is not Route.AMBIGUOUS and is_listed(pool, path)


def is_listed(pool: PoolSettings, path: str) -> bool:
    return any(fnmatchcase(path, glob) for glob in pool.routes)
