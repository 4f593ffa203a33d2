"""Python in its variety. `observe()` must give the same whether or not this is guarded.

It needs no torch, so it runs on interpreters that torch does not support yet.
"""

from __future__ import annotations

import asyncio
import dataclasses
import enum
import functools
import inspect
import pickle
import traceback
from typing import Dict, Generic, List, TypeVar

T = TypeVar("T")
KEY = "k"
events = []


class Loud:
    def __init__(self, name):
        self.name = name
        events.append(f"make {name}")

    def __getitem__(self, key):
        events.append(f"get {self.name}")
        return self

    def __setitem__(self, key, value):
        events.append(f"set {self.name}")

    def __delitem__(self, key):
        events.append(f"del {self.name}")

    def __iadd__(self, other):
        events.append(f"iadd {self.name}")
        return self

    def __getattribute__(self, name):
        if name != "name":
            events.append(f"attribute {name}")
        return object.__getattribute__(self, name)

    def view(self, *args, **kwargs):
        events.append(f"view from {inspect.currentframe().f_back.f_code.co_name}")
        return self

    def reshape(self, *args, **kwargs):
        raise ValueError


def order():
    Loud("a")[Loud("b")] = Loud("c")[Loud("d")]
    Loud("e")[Loud("f")] += Loud("g")
    del Loud("h")[Loud("i")], Loud("j")[KEY][KEY]
    Loud("k").view(Loud("l"), *[Loud("m")], size=Loud("n"))
    Loud("o")[KEY], [*Loud("p")[KEY]] = 1, ()
    for Loud("q")[KEY] in (1, 2):
        pass
    Loud("r")[KEY]: List[T] = 0


class Base(Generic[T]):
    table = {KEY: 1}  # noqa: RUF012
    first = table[KEY]

    def view(self, key):
        return self.table[key]


class Derived(Base[int]):
    __secret = {KEY: 2}  # noqa: RUF012

    def view(self, key):
        return super().view(key) + self.__secret[key]

    @property
    def value(self):
        return self.__secret[KEY]

    @classmethod
    def make(cls, key=KEY, /, *, extra=Base.table[KEY]):
        return cls.table[key] + extra


class Colour(enum.Enum):
    RED = Base.table[KEY]


@dataclasses.dataclass
class Record:
    boxes: Dict[str, List[T]]


def unwrapped_decorator(function):
    return lambda *args: ("decorated", function(*args))


@unwrapped_decorator
@functools.lru_cache(maxsize=None)
def decorated(text, index):
    return text[index]


def counter():
    counts = [0]
    last = None

    def bump(index):
        nonlocal last
        counts[index] += 1
        last = counts[index]
        return last

    return bump


def generator(items, index):
    """Its docstring."""
    items[(yield items[index])] = yield
    yield from (items[i] for i in range(len(items)))


async def coroutine(items, index):
    return items[await asyncio.sleep(0, index)]


def annotated(x: List[T], *rest: Dict[str, T]) -> List[T]:
    return locals()


def failing(way):
    chain = Loud("chain")
    # fmt: off
    if way == 0:
        return {}[
            KEY
        ]
    if way == 1:
        return (chain
            .view(1)
            .reshape(2))
    if way == 2:
        return (chain
            .reshape(shape=2))
    return (chain
        .reshape(*[2]))
    # fmt: on


def frames(way):
    try:
        failing(way)
    except (KeyError, ValueError) as error:
        return [(frame.name, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]


def observe():
    events.clear()
    order()
    steps, bump, items = generator([5, 6], 1), counter(), [1, 2]
    return [
        list(events),
        (Derived().view(KEY), Derived().value, Derived.make(), Base.first, [*Colour.__members__]),
        (decorated("abc", 1), bump(0), bump(0), [y := items[i] for i in (0, 1)], y),
        (next(steps), steps.send(9), steps.send(0), *steps, generator.__doc__, __doc__),
        asyncio.run(coroutine(items, 1)),
        (annotated.__annotations__, Record.__annotations__, annotated(1), f"{items[y - 1]=}"),
        [frames(way) for way in range(4)],
        (pickle.loads(pickle.dumps(order)) is order, pickle.loads(pickle.dumps(Record({}))).boxes),
        (inspect.getsource(Derived.view), str(inspect.signature(Derived.make))),
    ]
