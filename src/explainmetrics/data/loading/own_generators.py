"""Seeding and restoring the random generators that the user's own objects hold, such as a dataset's."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from operator import is_
from random import Random
from typing import Any

import numpy as np
import torch

from explainmetrics.core.draws import seed_of
from explainmetrics.core.randomness import owns_global_generators
from explainmetrics.core.swallowed_errors import logging_errors
from explainmetrics.data.loading.references import reachable

Generator = torch.Generator | np.random.Generator | np.random.RandomState | Random


class OwnGenerators:
    """The generators inside some ``data``, and inside some ``code``: functions, modules or other objects that are run.

    The datasets that ``code`` holds are left out, since another thread may be loading from them. In a background
    thread nothing is done, as for the global generators.
    """

    def __init__(self, data: object = None, code: object = None) -> None:
        found = reachable(data, code, Generator) if owns_global_generators() else []
        self._generators = [x for x in found if issubclass(type(x), Generator) and _has_state(x)]
        self._attributes = [vars(x) for x in found if type(x).__dictoffset__ and not issubclass(type(x), type)]

    @contextmanager
    def kept(self) -> Iterator[None]:
        """Undo the block's draws. A generator that it stores in an attribute, as on first use, is taken out again."""
        states, before = list(map(_state_of, self._generators)), [x.copy() for x in self._attributes]
        try:
            yield
        finally:
            for generator, state in zip(self._generators, states, strict=True):
                _assign(generator, state)
            for attributes, earlier in zip(self._attributes, before, strict=True):
                if len(attributes) != len(earlier) or not all(map(is_, attributes.values(), earlier.values())):
                    _put_back_generators(attributes, earlier)

    def seed(self, seed: int) -> None:
        """Seed the generators. Call it inside :meth:`kept`, or in a worker."""
        for generator, number in zip(self._generators, self._numbers, strict=True):
            _assign(generator, _state_of(_seeded_like(generator, seed_of(seed, number))))

    @cached_property
    def _numbers(self) -> list[int]:
        """A number for each generator. Equal states share one, since they keep an image and its mask in step."""
        states = map(_state_of, self._generators)
        keys = [pickle.dumps(x.tolist() if isinstance(x, torch.Tensor) else x) for x in states]
        return list(map(keys.index, keys))


def _put_back_generators(attributes: dict[str, Any], earlier: dict[str, Any]) -> None:
    for name in [name for name, x in attributes.items() if issubclass(type(x), Generator)]:
        if name in earlier:
            attributes[name] = earlier[name]
        else:
            del attributes[name]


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


def _seeded_like(generator: Generator, seed: int) -> Generator:
    if isinstance(generator, torch.Generator):
        return torch.Generator(generator.device).manual_seed(seed)
    if isinstance(generator, Random):
        return Random(seed)
    bits = generator.bit_generator if isinstance(generator, np.random.Generator) else generator._bit_generator
    return np.random.Generator(type(bits)(seed))
