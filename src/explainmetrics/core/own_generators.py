"""Restoring the random generators that the user's own objects hold, such as a dataset's or a transform's."""

import gc
import site
import sys
import sysconfig
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from logging import Logger
from pathlib import Path
from random import Random, SystemRandom
from types import CodeType, FrameType, FunctionType, ModuleType, UnionType
from typing import Any

import numpy as np
import torch

from explainmetrics.core.draws import seed_of
from explainmetrics.core.randomness import owns_global_generators

Generator = torch.Generator | np.random.Generator | np.random.RandomState | Random

_NOT_SEARCHED = (torch.Tensor, ModuleType, FrameType, Logger, SystemRandom)
_OUR_FOLDER = str(Path(__file__).parents[1])
_LIBRARY_FOLDERS = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages(), _OUR_FOLDER)
_MOST_ITEMS = 1000  # a longer container holds samples or a vocabulary
_MOST_OBJECTS = 100_000


class OwnGenerators:
    """The generators that ``holders`` can reach through attributes, containers, closures and globals.

    The search does not enter the objects in ``outside``.
    """

    def __init__(self, *holders: object, outside: Iterable[object] = ()) -> None:
        reached = islice(_reachable(holders, outside), _MOST_OBJECTS)
        self._generators: list[Any] = [x for x in reached if issubclass(type(x), Generator)]

    def states(self, seed: int | None = None) -> list[object]:
        """Return each generator's current state, or the one that ``seed`` would give it."""
        if seed is None:
            return list(map(_state_of, self._generators))
        return [_state_of(_seeded_like(x, seed_of(seed, number))) for number, x in enumerate(self._generators)]

    @contextmanager
    def kept(self, states: list[object] | None = None) -> Iterator[None]:
        """Undo the block's draws. As with the global generators, a background thread leaves them alone.

        The block starts from ``states`` if they are given, and updates that list, so that a later one can continue.
        """
        if not self._generators or not owns_global_generators():
            yield
            return
        before = self.states()
        try:
            self._assign(states or before)
            yield
        finally:
            if states is not None:
                states[:] = self.states()
            self._assign(before)

    def _assign(self, states: list[Any]) -> None:
        for generator, state in zip(self._generators, states, strict=True):
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = state
            else:
                (generator.setstate if isinstance(generator, Random) else generator.set_state)(state)


def _state_of(generator: Generator) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if isinstance(generator, Random) else generator.get_state()


def _seeded_like(generator: Generator, seed: int) -> Generator:
    if isinstance(generator, torch.Generator):
        return torch.Generator(generator.device).manual_seed(seed)
    if isinstance(generator, Random):
        return Random(seed)
    bits = generator.bit_generator if isinstance(generator, np.random.Generator) else generator._bit_generator
    return np.random.Generator(type(bits)(seed))


def _reachable(holders: Iterable[object], outside: Iterable[object]) -> Iterator[object]:
    """Yield each object that the holders lead to, nearest first."""
    queue, seen = deque(holders), {id(x): x for x in outside}
    while queue:
        item = queue.popleft()
        if id(item) not in seen and not issubclass(type(item), _NOT_SEARCHED):
            seen[id(item)] = item
            yield item
            queue += _held_by(item)


def _held_by(item: Any) -> Iterable[object]:
    """Return what an object refers to."""
    kind = type(item)
    if kind is FunctionType:
        named = map(item.__globals__.get, _names_in(item.__code__))
        others = item.__closure__, item.__defaults__, item.__kwdefaults__
        return [*_worth_searching(named, item.__module__, Generator), *others]
    if issubclass(kind, type):
        return [*_worth_searching(vars(item).values(), item.__module__, Generator | FunctionType), *item.__bases__]
    if issubclass(kind, list | tuple | dict | set | deque) and len(item) > _MOST_ITEMS:
        return ()
    return gc.get_referents(item)


def _worth_searching(members: Iterable[object], module: str, kinds: UnionType) -> Iterable[object]:
    """Keep only some ``kinds`` of an installed library's globals or class attributes. The others lead all over it."""
    path = getattr(sys.modules.get(module), "__file__", None)
    is_users = module == "__main__" or (path is not None and not path.startswith(_LIBRARY_FOLDERS))
    return members if is_users else [x for x in members if issubclass(type(x), kinds)]


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):  # a comprehension or a lambda
            yield from _names_in(inner)
