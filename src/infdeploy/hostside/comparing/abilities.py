"""Finds out what a chat server can do, by asking it to."""

from __future__ import annotations

import base64
import json
import struct
import zlib
from typing import Callable, Mapping, NamedTuple, Sequence

from ..probing.answers import read_answer
from ..system import http
from .asking import Asker, user_says

# The tokens that an answer gets at first, and those that it gets if it was cut short and may yet succeed.
_ROOM, _MORE_ROOM = 48, 512
_CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "enum": ["Paris", "Rome"]}},
    "required": ["city"],
    "additionalProperties": False,
}
_WEATHER = {"name": "get_weather", "description": "Gives the weather in a city", "parameters": _CITY}


class Ability(NamedTuple):
    name: str
    # It ends the sentence "The old release could ...".
    words: str
    # The same request in other words follows, so that one unlucky answer is not taken for a loss.
    questions: Sequence[Mapping[str, object]]
    is_shown_by: Callable[[http.Reply], bool]
    # The first token settles it.
    is_quick: bool = False


class Attempt(NamedTuple):
    # None if the model was still thinking when its room ran out.
    is_able: bool | None
    # What the server said, in a line.
    said: str


def try_old(asker: Asker, ability: Ability) -> Attempt:
    """Asks once. Only a model that thinks gets more room: any other would spend it on what it cannot do."""
    reply = asker.generate(ability.questions[0], 1 if ability.is_quick else _ROOM)
    answer = read_answer(reply.json())
    if not ability.is_shown_by(reply) and answer.is_cut_short and answer.has_thought:
        reply = asker.generate(ability.questions[0], _MORE_ROOM)
    return Attempt(ability.is_shown_by(reply), _quote(reply))


def try_new(asker: Asker, ability: Ability) -> Attempt:
    """Gives a release every chance to show what the one before it could do."""
    attempts = []
    for question in ability.questions:
        reply = asker.generate(question, 1 if ability.is_quick else _ROOM)
        if not ability.is_shown_by(reply) and read_answer(reply.json()).is_cut_short:
            roomy = asker.generate(question, _MORE_ROOM)
            # Engines refuse a limit that is beyond their context.
            reply = roomy if roomy.status == 200 else reply
        if ability.is_shown_by(reply):
            return Attempt(True, _quote(reply))
        answer = read_answer(reply.json())
        is_thinking = answer.is_cut_short and answer.has_thought and not answer.text
        attempts.append(Attempt(None if is_thinking and ability.name != "reasoning" else False, _quote(reply)))
    return next((attempt for attempt in attempts if attempt.is_able is False), attempts[0])


def _message(reply: http.Reply) -> Mapping[str, object]:
    try:
        return dict(reply.json()["choices"][0]["message"])
    except (LookupError, TypeError, ValueError):
        return {}


def _quote(reply: http.Reply) -> str:
    if reply.status != 200:
        return f"status {reply.status}: {reply.text}"
    message = _message(reply)
    keys = ("tool_calls", "reasoning_content", "reasoning", "content")
    parts = {key: message[key] for key in keys if message.get(key)}
    return json.dumps(parts.get("content", "") if parts.keys() <= {"content"} else parts, ensure_ascii=False)


def _is_accepted(reply: http.Reply) -> bool:
    return reply.status == 200 and bool(_message(reply))


def _stops(reply: http.Reply) -> bool:
    answer = read_answer(reply.json())
    return bool(answer.text) and not answer.is_cut_short


def _keeps_reasoning_apart(reply: http.Reply) -> bool:
    message = _message(reply)
    return bool(message.get("reasoning_content") or message.get("reasoning"))


def _calls_the_tool(reply: http.Reply) -> bool:
    try:
        function = reply.json()["choices"][0]["message"]["tool_calls"][0]["function"]
        arguments = function["arguments"]
        # TGI gives the object itself.
        parsed = json.loads(arguments) if isinstance(arguments, str) else arguments
        return bool(function["name"] == _WEATHER["name"] and parsed["city"])
    except (LookupError, TypeError, ValueError):
        return False


def _follows_the_schema(reply: http.Reply) -> bool:
    try:
        return json.loads(read_answer(reply.json()).text) in ({"city": "Paris"}, {"city": "Rome"})
    except ValueError:
        return False


def _red_square(side: int = 64) -> str:
    """Returns a PNG as a data URL. Some vision models refuse an image that is smaller than their patches."""

    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header, rows = struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0), (b"\0" + b"\xff\0\0" * side) * side
    image = b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    return f"data:image/png;base64,{base64.b64encode(image).decode()}"


def _asking(*prompts: object, **fields: object) -> list[Mapping[str, object]]:
    return [{**user_says(prompt), **fields} for prompt in prompts]


_FOR_WEATHER = ("What is the weather in Paris? Use the tool.", "Call get_weather for Rome.")
_TOOLS = [{"type": "function", "function": _WEATHER}]
ABILITIES = (
    Ability(
        "stopping",
        "stop by itself",
        _asking("What is the capital of France? Answer in one word.", "Say hello, and nothing else."),
        _stops,
    ),
    Ability(
        "reasoning",
        "keep its reasoning apart from its answer",
        _asking("What is 17 times 23?", "Which is larger, 2 to the 10th or 10 cubed?"),
        _keeps_reasoning_apart,
    ),
    # A model may rightly choose not to call a tool, and its clients' requests still have to be taken.
    Ability("tools", "take a request that has tools", _asking(_FOR_WEATHER[0], tools=_TOOLS), _is_accepted, True),
    Ability("tool_call", "call a tool", _asking(*_FOR_WEATHER, tools=_TOOLS), _calls_the_tool),
    Ability(
        "named_tool_call",
        "call the tool that a request names",
        _asking(
            *_FOR_WEATHER,
            tools=[{"type": "function", "function": {**_WEATHER, "strict": True}}],
            tool_choice={"type": "function", "function": {"name": _WEATHER["name"]}},
        ),
        _calls_the_tool,
    ),
    Ability(
        "json_schema",
        "answer to a JSON schema",
        _asking(
            "Give the capital of France as JSON.",
            "Give the capital of Italy as JSON.",
            response_format={"type": "json_schema", "json_schema": {"name": "city", "strict": True, "schema": _CITY}},
        ),
        _follows_the_schema,
    ),
    Ability(
        "image",
        "take an image",
        _asking([{"type": "image_url", "image_url": {"url": _red_square()}}, {"type": "text", "text": "Its colour?"}]),
        _is_accepted,
        True,
    ),
)
