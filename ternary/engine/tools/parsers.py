"""Reading calls as they are written. The grammar has kept them well formed."""

import codecs
import json
import re
import secrets
from collections.abc import Mapping

from ternary.engine.results import CallDelta
from ternary.engine.text import unfinished_stop
from ternary.engine.tools.parameters import Parameter, Parameters

END_OF_VALUE = "\n</parameter>\n"
_JSON_HEAD = re.compile(r'"name"\s*:\s*"([^"]*)"\s*,\s*"arguments"\s*:\s*(?=\{)')
_FUNCTION = re.compile(r"<function=([^>]*)>\n")
_PARAMETER_OR_END = re.compile(r"<parameter=(.*)>(?=\n)|</function>")


class CallParser:
    """Gives each call's name, and then its arguments as pieces of JSON."""

    def __init__(self, tools: Mapping[str, Parameters]) -> None:
        self.finished = 0
        self._tools = tools
        self._open: Parameters | None = None  # of the call that is being written
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._text = ""  # not yet read
        self._deltas: list[CallDelta] = []

    @property
    def demands_repeats(self) -> bool:
        return bool(self._open and self._open.demands_repeats)

    def push(self, piece: bytes) -> list[CallDelta]:
        self._text += self._decoder.decode(piece)
        while self._step():
            pass
        deltas, self._deltas = self._deltas, []
        return deltas

    def _step(self) -> bool:
        """False once it needs more text."""
        raise NotImplementedError

    def _begin(self, head: re.Pattern[str]) -> bool:
        if match := head.search(self._text):
            self._open, self._text = self._tools[match[1]], self._text[match.end() :]
            self._deltas.append(CallDelta(self.finished, f"call_{secrets.token_hex(12)}", match[1], ""))
        return bool(match)

    def _write(self, arguments: str) -> None:
        if arguments:
            self._deltas.append(CallDelta(self.finished, None, None, arguments))

    def _end(self) -> None:
        self._open, self.finished = None, self.finished + 1


class JsonParser(CallParser):
    """{"name": "add", "arguments": {"a": 1}}, alone or in a list."""

    _depth, _in_string, _escaped = 0, False, False

    def _step(self) -> bool:
        if not self._open:
            return self._begin(_JSON_HEAD)
        length = next((index + 1 for index, character in enumerate(self._text) if self._closes(character)), None)
        self._write(self._text[:length])
        self._text = self._text[length:] if length else ""
        if length:
            self._end()
        return bool(length)

    def _closes(self, character: str) -> bool:
        if self._escaped:
            self._escaped = False
        elif character == '"':
            self._in_string = not self._in_string
        elif self._in_string:
            self._escaped = character == "\\"
        else:
            self._depth += (character == "{") - (character == "}")
        return not self._depth


class TaggedParser(CallParser):
    """<function=add>, then <parameter=a>, a value and </parameter> for each argument, each on a line of its own.

    What can only be a string is given as it comes. Other values are given whole, once their type is known.
    """

    _parameter: Parameter | None = None
    _has_arguments = _at_start = False

    def _step(self) -> bool:
        if not self._open:
            self._has_arguments = False
            return self._begin(_FUNCTION)
        if self._parameter:
            return self._read_value(self._parameter)
        if not (match := _PARAMETER_OR_END.match(self._text)):
            return False
        self._text, key = self._text[match.end() :], match[1]
        if key is None:
            self._write("}" if self._has_arguments else "{}")
            self._end()
            return True
        self._parameter = parameter = self._open.named.get(key, self._open.others)
        assert parameter
        quote = "" if parameter.other_types else '"'
        self._write(f"{', ' if self._has_arguments else '{'}{json.dumps(key, ensure_ascii=False)}: {quote}")
        self._has_arguments = self._at_start = True
        return True

    def _read_value(self, parameter: Parameter) -> bool:
        """The line break before the value is still there, since an empty value may share it with the closing tag."""
        value, found, rest = self._text.partition(END_OF_VALUE)
        if not found:
            if parameter.other_types:
                return False
            sure = unfinished_stop(value, [END_OF_VALUE])
            value, rest = value[:sure], value[sure:]
        if value and self._at_start:
            value, self._at_start = value[1:], False
        if parameter.other_types:
            self._write(parameter.as_json(value))
        else:
            self._write(json.dumps(value, ensure_ascii=False)[1 : None if found else -1])
        self._text, self._parameter = rest, None if found else parameter
        return bool(found)
