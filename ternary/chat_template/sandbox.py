"""Jinja as Hugging Face chat templates expect it, with a budget of time and memory, since they are untrusted.

Jinja's sandbox keeps a template away from Python's internals, but lets it loop for ever or build a huge string.
Here each value that a template computes or prints is charged to a budget, and the few operations whose result can
dwarf their arguments are charged before they run, or are left out.
"""

import io
import json
import re
import time
from collections.abc import Callable, Mapping, MappingView
from contextvars import ContextVar
from datetime import datetime
from functools import wraps
from types import GeneratorType, MethodType
from typing import Any, NoReturn, cast

from jinja2 import TemplateSyntaxError, nodes, pass_context
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from ternary.errors import TernaryError

MAX_SOURCE_CHARACTERS = 100_000
_MAX_INTEGER_BITS = 4096
_ITEM_SIZE = 8  # what a container spends on an item, in characters

_OMITTED_FILTERS = ("batch", "center", "pprint", "round", "slice", "striptags", "sum", "urlize", "wordwrap")
_FREE_FILTERS = ("count", "first", "last", "length")  # often applied to all messages, once for each
_OMITTED_METHODS = frozenset(
    ("center", "encode", "expandtabs", "format_map", "fromkeys", "ljust", "rjust", "to_bytes", "translate", "zfill")
)
_WIDE_FIELD = re.compile(r"%[^%a-zA-Z]*(\*|\d{4})|%\(|[{][^{}]*:[^{}:]*([{]|\d{4})")
_COMPUTED = (
    *(nodes.BinExpr, nodes.Call, nodes.Compare, nodes.Concat, nodes.Dict),
    *(nodes.Filter, nodes.List, nodes.Test, nodes.Tuple),
)


class _Budget:
    """What one rendering may use. It grows with the conversation, so a long one is not refused."""

    def __init__(self, variables: Mapping[str, Any]) -> None:
        given = _size(variables, limit=2**32)
        self._largest_value = 2**20 + 8 * given
        self._characters = 2**26 + 64 * given
        self._deadline = time.thread_time() + 1.5 + given / 100_000

    def charge(self, size: int) -> None:
        self._characters -= size
        if size > self._largest_value or self._characters < 0:
            raise TernaryError("the chat template needs too much memory")
        if time.thread_time() > self._deadline:
            raise TernaryError("the chat template takes too long")

    def size(self, value: Any) -> int:
        return _size(value, self._largest_value)


_budget: ContextVar[_Budget] = ContextVar("budget")


def _size(value: Any, limit: int) -> int:
    """About the length of a value when printed. Counting stops past the limit, as a value may contain itself."""
    total, pending = 0, [value]
    while pending and total <= limit:
        item = pending.pop()
        if isinstance(item, str):
            total += len(item)
        elif isinstance(item, int):
            total += item.bit_length() // 3 if item.bit_length() <= _MAX_INTEGER_BITS else limit + 1
        elif isinstance(item, MethodType):
            pending.append(item.__self__)
        elif isinstance(item, Namespace):
            pending.append(object.__getattribute__(item, "__dict__"))
        elif isinstance(item, Mapping | MappingView | list | tuple | set | range):
            total += _ITEM_SIZE * len(item)
            if not isinstance(item, range):
                pending += [*item, *item.values()] if isinstance(item, Mapping) else item  # type: ignore[arg-type]
    return total


def _charge_operation(name: str, subject: Any, *arguments: Any) -> None:
    """Charge an upper bound on what an operator, method or filter will build, before it runs."""
    budget = _budget.get()
    size, others = budget.size(subject), budget.size(arguments)
    number = max((abs(item) for item in (subject, *arguments) if isinstance(item, int)), default=0)
    if name == "*" and isinstance(subject, int) != isinstance(arguments[0], int):
        size = number * budget.size(arguments[0] if isinstance(subject, int) else subject)
    elif name == "**" and isinstance(arguments[0], int) and arguments[0] > _MAX_INTEGER_BITS:
        raise TernaryError("the chat template needs too much memory")
    elif name in ("%", "format") and not isinstance(subject, int | float):
        if _WIDE_FIELD.search(text := str(subject)):
            raise TernaryError("the chat template uses a format field that is too wide or not supported")
        size += (text.count("%") + text.count("{")) * 1000 + text.count("{") * others
    elif name == "replace" and len(arguments) > 1:
        size += max(str(subject).count(str(item)) for item in arguments[:2]) * max(map(budget.size, arguments))
    elif name == "join":
        size += len(subject) * others
    elif name == "indent":
        size += len(f"{subject}\n".splitlines()) * (others + number)
    elif name in ("strip", "lstrip", "rstrip", "trim"):
        size += size * others // 1000  # time, not memory: each character is looked for among those to strip
    budget.charge(size + others)


@pass_context  # so that Jinja does not run it while compiling
def _charged(_context: Context, value: Any) -> Any:
    budget = _budget.get()
    budget.charge(budget.size(value))
    return value


def _charged_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    subject_at = int(hasattr(function, "jinja_pass_arg"))

    @wraps(function)
    def charged(*args: Any, **kwargs: Any) -> Any:
        subject, *rest = args[subject_at:]
        if name == "join" or isinstance(subject, GeneratorType):
            subject = list(subject)
        _charge_operation(name, subject, *rest, *kwargs.values())
        return function(*args[:subject_at], subject, *rest, **kwargs)

    return charged


class _InsertCharges(NodeTransformer):
    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        super().generic_visit(node)
        if isinstance(node, nodes.Output | nodes.Concat):
            node.nodes = [self._charge(child) for child in node.nodes]
        elif isinstance(node, nodes.For):
            node.body.insert(0, nodes.ExprStmt(self._charge(nodes.Const(None)), lineno=node.lineno))
            node.test = node.test and self._charge(node.test)
        elif isinstance(node, nodes.CallBlock):
            node.call = cast(nodes.Call, node.call.node)  # Jinja needs the bare call here
        is_slice = isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Slice)
        if is_slice or (isinstance(node, _COMPUTED) and getattr(node, "ctx", "load") == "load"):
            return self._charge(node)
        return node

    @staticmethod
    def _charge(node: nodes.Node) -> nodes.Filter:
        return nodes.Filter(node, "_charged", [], [], None, None, lineno=node.lineno, environment=node.environment)


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes no output."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    indent_width = indent if isinstance(indent, int) else len(indent or "")
    if indent_width > 16 or any(len(separator) > 16 for separator in separators or ()):
        raise TernaryError("the chat template needs too much memory")
    encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)
    chunks = []
    for chunk in encoder.iterencode(value):
        _budget.get().charge(len(chunk))
        chunks.append(chunk)
    return "".join(chunks)


def _raise_exception(message: Any) -> NoReturn:
    raise TernaryError(f"the chat template refuses these messages: {_one_line(message)}")


def _strftime_now(pattern: str) -> str:
    _charge_operation("%", pattern)
    return datetime.now().strftime(pattern)


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("*", "**", "%", "+"))

    def __init__(self) -> None:
        super().__init__(trim_blocks=True, lstrip_blocks=True, optimized=False)
        self.add_extension(loopcontrols)
        self.add_extension(_GenerationTag)
        filters = {**self.filters, "tojson": _to_json}
        self.filters = {name: _charged_filter(name, filters[name]) for name in filters if name not in _OMITTED_FILTERS}
        self.filters.update({name: filters[name] for name in _FREE_FILTERS}, _charged=_charged)
        del self.globals["lipsum"]
        self.globals.update(raise_exception=_raise_exception, strftime_now=_strftime_now)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        return attr not in _OMITTED_METHODS and super().is_safe_attribute(obj, attr, value)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        _charge_operation(operator, left, right)
        return super().call_binop(context, operator, left, right)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        method = getattr(function, "__wrapped__", function)  # the sandbox wraps str.format
        if isinstance(text := getattr(method, "__self__", None), str):
            if method.__name__ == "join" and args:
                args = (list(args[0]), *args[1:])
                _charge_operation("join", args[0], text)
            else:
                given = [value for key, value in kwargs.items() if key not in ("_loop_vars", "_block_vars")]
                _charge_operation(method.__name__, text, *args, *given)
        return super().call(context, function, *args, **kwargs)


class SandboxedTemplate:
    """A compiled template. Whatever goes wrong in it is a `TernaryError`."""

    def __init__(self, source: str) -> None:
        if len(source) > MAX_SOURCE_CHARACTERS:
            raise TernaryError(f"the chat template is longer than {MAX_SOURCE_CHARACTERS:,} characters")
        sandbox = _Sandbox()
        try:
            self._template = sandbox.from_string(_InsertCharges().visit(sandbox.parse(source)))
        except TemplateSyntaxError as error:
            raise TernaryError(f"the chat template is not valid, at line {error.lineno}: {_one_line(error)}") from None
        except Exception as error:  # Python's compiler has limits of its own, such as on nesting
            raise TernaryError(f"the chat template cannot be compiled: {_one_line(error)}") from None

    def render(self, variables: Mapping[str, Any], check_start: Callable[[str], None]) -> str:
        """`check_start` sees the text so far each time that it has doubled, and may raise an error."""
        previous = _budget.set(_Budget(variables))
        try:
            text, next_check = io.StringIO(newline=""), 1 << 14
            for chunk in self._template.generate(variables):
                text.write(chunk)
                if text.tell() >= next_check:
                    check_start(text.getvalue())
                    next_check = 2 * text.tell()
            return text.getvalue()
        except TernaryError:
            raise
        except Exception as error:  # a template can provoke any of Python's errors
            raise TernaryError(f"the chat template failed: {type(error).__name__}: {_one_line(error)}") from None
        finally:
            _budget.reset(previous)


def _one_line(message: Any) -> str:
    return " ".join("".join(c if c.isprintable() else " " for c in str(message)[:300]).split())
