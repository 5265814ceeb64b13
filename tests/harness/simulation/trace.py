"""Keeps the calls and faults of one schedule, to be printed if it fails."""


class Trace:
    def __init__(self, clock):
        self._clock, self._lines = clock, []
        self.calls = []

    def note(self, text):
        self._lines.append((self._clock.now, text))

    def note_call(self, call):
        call.number, call.at = len(self.calls), self._clock.now
        self.calls.append(call)
        self.note(f"#{call.number} {call.host.name}: {call.name} {call.subject}")

    def note_reply(self, call, reply):
        result = reply.get("result")
        if "error" in reply:
            self.note(f"   #{call.number} fails: {reply['error']['message']}")
        elif isinstance(result, dict) and "kind" in result:
            self.note(f"   #{call.number} says {result['kind']}")
        elif isinstance(result, (str, list)):
            self.note(f"   #{call.number} says {result}")

    def __str__(self):
        return "\n".join(f"{at:9.2f}  {text}" for at, text in self._lines)
