"""Reads a pickle as data. It imports nothing and calls nothing: a call becomes a record of that call.

Python's own unpickler is no substitute, even with `find_class` replaced: a few bytes can make it allocate
gigabytes for its memo, or hash a deeply nested tuple.
"""

import pickletools
from dataclasses import dataclass, field
from typing import IO, Any

from ....basics import limits
from ..container import is_count

_LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT"),
    *("STRING", "BINSTRING", "SHORT_BINSTRING", "UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"),
    *("BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8", "NONE"),
}
_DICT_CLASSES = ("collections.OrderedDict", "collections.defaultdict", "builtins.dict")


class BadPickle(Exception):
    pass


@dataclass(eq=False)
class Global:
    name: str


@dataclass(eq=False, repr=False)
class Call:
    """An object that the pickle would have built. `items` is what it was given if it acts as a dict."""

    name: str
    arguments: Any
    items: dict[str, Any] = field(default_factory=dict)


@dataclass(eq=False, repr=False)
class Persistent:
    """A reference to data outside the pickle."""

    identifier: Any


def read_pickle(file: IO[bytes], where: object) -> tuple[Any, list[Persistent]]:
    """The next pickle in the file, and its references to outside data."""
    machine = _Machine()
    try:
        for count, (opcode, argument, _) in enumerate(pickletools.genops(file)):
            if count > limits.PICKLE_OPERATIONS:
                limits.enforce(count, limits.PICKLE_OPERATIONS, "pickle operations", where)
            machine.execute(opcode.name, argument)
        return machine.stack.pop(), machine.references
    except (ValueError, LookupError, TypeError, OverflowError, DeprecationWarning) as error:
        raise BadPickle(str(error)[:200]) from None


class _Machine:
    def __init__(self) -> None:
        self.stack: list[Any] = []
        self.references: list[Persistent] = []
        self._marks: list[int] = []
        self._memo: dict[str, Any] = {}  # keyed by text, whose hashes a stranger cannot make collide

    def execute(self, opcode: str, argument: Any) -> None:
        stack = self.stack
        match opcode:
            case _ if opcode in _LITERALS:
                stack.append(argument)
            case "PUT" | "BINPUT" | "LONG_BINPUT":
                self._memo[str(argument)] = stack[-1]
            case "MEMOIZE":
                self._memo[str(len(self._memo))] = stack[-1]
            case "GET" | "BINGET" | "LONG_BINGET":
                stack.append(self._memo[str(argument)])
            case "MARK":
                self._marks.append(len(stack))
            case "NEWTRUE" | "NEWFALSE":
                stack.append(opcode == "NEWTRUE")
            case "EMPTY_TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(self._pop(0 if opcode == "EMPTY_TUPLE" else int(opcode[-1])))
            case "TUPLE" | "LIST" | "FROZENSET":
                stack.append(self._pop_to_mark())
            case "EMPTY_LIST" | "EMPTY_SET":
                stack.append([])
            case "EMPTY_DICT" | "DICT":
                stack.append(_named(self._pop_to_mark()) if opcode == "DICT" else {})
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = self._pop(1) if opcode == "APPEND" else self._pop_to_mark()
                if isinstance(stack[-1], list):
                    stack[-1] += items
            case "SETITEM" | "SETITEMS":
                pairs = _named(self._pop(2) if opcode == "SETITEM" else self._pop_to_mark())
                if not isinstance(stack[-1], dict | Call):
                    raise ValueError("items for something that is no dict")
                (stack[-1].items if isinstance(stack[-1], Call) else stack[-1]).update(pairs)
            case "GLOBAL":
                stack.append(Global(argument.replace(" ", ".")))
            case "STACK_GLOBAL":
                stack.append(Global(".".join(part[: limits.KEY_LENGTH] for part in self._pop(2))))
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                stack.append(_call(*self._pop(3 if opcode == "NEWOBJ_EX" else 2)[:2]))
            case "INST":
                stack.append(Call(argument.replace(" ", "."), self._pop_to_mark()))
            case "OBJ":
                function, *arguments = self._pop_to_mark()
                stack.append(_call(function, arguments))
            case "BINPERSID":
                self.references.append(Persistent(stack.pop()))
                stack.append(self.references[-1])
            case "BUILD" | "POP":
                stack.pop()
            case "POP_MARK":
                self._pop_to_mark()
            case "DUP":
                stack.append(stack[-1])
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                raise ValueError(f"it uses {opcode}, which torch never writes")

    def _pop(self, count: int) -> list[Any]:
        if not 0 <= count <= len(self.stack):
            raise ValueError("its stack runs empty")
        return [self.stack.pop() for _ in range(count)][::-1]

    def _pop_to_mark(self) -> list[Any]:
        return self._pop(len(self.stack) - self._marks.pop())


def _named(flat: list[Any]) -> dict[str, Any]:
    """Make a dict of alternating keys and values. Keys other than text and numbers name no tensor, and are dropped."""
    pairs = zip(flat[::2], flat[1::2], strict=True)
    return {str(key): value for key, value in pairs if isinstance(key, str) or is_count(key)}


def _call(function: Any, arguments: Any) -> Any:
    name = function.name if isinstance(function, Global) else "an object"
    match arguments:
        case [list() as pairs] if name in _DICT_CLASSES:  # Python 2 passed the items as an argument
            items = _named([part for pair in pairs for part in pair[:2]])
            pairs.clear()  # so that a pickle cannot have one long list copied again and again
            return items
    return {} if name in _DICT_CLASSES else Call(name, arguments)
