"""The fields of a large request, in each shape that is hard to read in its own way."""

import json

PROSE = 'He said, "the loan is due", and left.\nShe did not {yet} agree. '
TOOL = {"type": "function", "function": {"name": "f", "description": PROSE * 4, "parameters": {}}}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "QUJD" * 60_000}}


def repeated(item, size):
    one = json.dumps(item)
    return "[" + ",".join([one] * (size // (len(one) + 1))) + "]"


def said(content):
    return f'"messages":[{{"role":"user","content":{content}}}]'


def text(unit, size, escaped=True):
    one = json.dumps(unit, ensure_ascii=escaped)[1:-1]
    return f'"{one * (size // len(one.encode()))}"'


def turns(content, size):
    return '"messages":' + repeated({"role": "user", "content": content}, size)


def keys(size):
    return ",".join(f'"{number:07x}":0' for number in range(size // 12))


SHAPES = {
    "one message": lambda size: said(text(PROSE, size)),
    "messages of 1 kB": lambda size: turns(PROSE * 16, size),
    "messages of 900 kB": lambda size: turns(PROSE * 13_500, size),
    "tiny messages": lambda size: turns("hi", size),
    "tools": lambda size: said('"hi"') + ',"tools":' + repeated(TOOL, size),
    "base64 images": lambda size: turns([IMAGE], size),
    "non-ASCII": lambda size: said(text("贷款到期了。", size, escaped=False)),
    "non-ASCII, escaped": lambda size: turns("贷款到期了。" * 25_000, size),
    "deep nesting": lambda size: said("[" * (size // 2) + "]" * (size // 2)),
    "tiny blocks": lambda size: turns([[{}] * 250] * 250, size),
    "tiny keys": keys,
    "tiny keys in a message": lambda size: said("{" + keys(size) + "}"),
}
