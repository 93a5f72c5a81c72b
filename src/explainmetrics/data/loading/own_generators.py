"""Restoring the random generators that the user's own objects hold, such as a dataset's."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, islice
from operator import is_
from random import Random
from typing import Any

import numpy as np
import torch

from explainmetrics.core.randomness import owns_global_generators
from explainmetrics.core.swallowed_errors import logging_errors
from explainmetrics.core.torch_private import MODULE_INTERNALS
from explainmetrics.data.loading.references import MOST_ITEMS, attributes_of, reachable

Generator = torch.Generator | np.random.Generator | np.random.RandomState | Random
Container = Any  # one of `_CONTAINERS`
_CONTAINERS = (dict, defaultdict, list, set)
_MOST_OWNERS = 1000  # the nearest ones, since each is copied for every batch


class OwnGenerators:
    """The generators inside some ``data``, and inside some ``code``: functions, modules or other objects that are run.

    The datasets that ``code`` holds are left out, since another thread may be loading from them. In a background
    thread nothing is done, as for the global generators.
    """

    def __init__(self, data: object = None, code: object = None) -> None:
        found = reachable(data, code, Generator) if owns_global_generators() else []
        self._generators = [x for x in found if issubclass(type(x), Generator) and _has_state(x)]
        owners = (x for x in found if type(x).__dictoffset__ and not issubclass(type(x), type))
        self._owners = list(map(_containers_of, islice(owners, _MOST_OWNERS)))
        self._containers = list(chain.from_iterable(self._owners))
        self._values = list(map(_values_of, self._containers))  # live views

    @contextmanager
    def kept(self) -> Iterator[None]:
        """Undo the block's draws.

        An object that stores a new generator, as on first use, is restored whole, so that it will make one again.
        """
        states = list(map(_state_of, self._generators))
        contents = {id(x): _copy(x) for x in self._containers}
        try:
            yield
        finally:
            for generator, state in zip(self._generators, states, strict=True):
                _assign(generator, state)
            if self._holds_a_generator():  # most models hold none, and this runs for every batch
                for containers in self._owners:
                    before = [contents[id(x)] for x in containers]
                    if any(map(_has_new_generator, containers, before)):
                        _refill(containers, before)

    def _holds_a_generator(self) -> bool:
        return any(issubclass(kind, Generator) for kind in set(map(type, chain.from_iterable(self._values))))


def _containers_of(owner: object) -> list[Container]:
    """Return the dict of an object's attributes, and the small containers among them."""
    attributes = attributes_of(owner)
    inner = [x for name, x in dict.items(attributes) if type(x) in _CONTAINERS and name not in MODULE_INTERNALS]
    return [attributes, *(x for x in inner if len(x) <= MOST_ITEMS)]


def _copy(container: Container) -> Container:
    return dict.copy(container) if isinstance(container, dict) else container.copy()  # an attribute may be named `copy`


def _values_of(container: Container) -> Container:
    return dict.values(container) if isinstance(container, dict) else container


def _has_new_generator(container: Container, before: Container) -> bool:
    now, then = _values_of(container), _values_of(before)
    if len(now) == len(then) and all(map(is_, now, then)):
        return False
    return any(issubclass(type(x), Generator) and all(x is not earlier for earlier in then) for x in now)


def _refill(containers: list[Container], contents: list[Container]) -> None:
    for container, content in zip(containers, contents, strict=True):
        kind: Any = type(content)
        kind.clear(container)
        (kind.extend if kind is list else kind.update)(container, content)


def _has_state(generator: Generator) -> bool:
    with logging_errors("Reading a generator's state"):  # `SystemRandom` has none
        return _state_of(generator) is not None
    return False


def _state_of(generator: Generator) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if isinstance(generator, Random) else generator.get_state()


def _assign(generator: Generator, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, Random):
        generator.setstate(state)
    else:
        generator.set_state(state)
