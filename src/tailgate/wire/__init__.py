"""What LLM APIs put on the wire, and what we read from it.

`request` recognises a call and `prompt` lays out its text. `framing` cuts a response into events,
and a `Dialect` from `openai`, `anthropic` or `gemini` reads them. `json_values` and `large_json`
read the JSON underneath.

Bytes go in and values come out: the package does no I/O, reads no clock, and may use only
`record`. What it can't understand is unknown, never an error, because the relay must go on.
"""
