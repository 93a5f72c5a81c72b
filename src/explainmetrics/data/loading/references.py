"""Following references from the user's objects: through attributes, containers, closures and globals."""

import gc
import inspect
import site
import sys
import sysconfig
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from logging import Logger
from pathlib import Path
from types import CodeType, FrameType, FunctionType, GeneratorType, ModuleType, UnionType
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, Dataset, Sampler

from explainmetrics.core.runtime import Collation

# A `Collation` leads to the evaluated dataset.
_NOT_ENTERED = (int, float, str, bytes, type(None), Tensor, ModuleType, FrameType, Logger, Collation)
_TABLES = (OrderedDict, dict, set)  # every module holds a dozen empty ones, for its hooks
_OUR_FOLDER = str(Path(__file__).parents[1])
_LIBRARY_FOLDERS = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages(), _OUR_FOLDER)
MOST_ITEMS, _MOST_ATTRIBUTES = 64, 1000  # a longer list or dict holds samples, which are all alike
_MOST_OBJECTS = 100_000


def reachable(data: object, code: object, wanted: type | UnionType, *, enters_iterators: bool = False) -> list[Any]:
    """Return the objects that ``data`` and ``code`` lead to. The search from ``code`` enters no dataset.

    Of an installed library's globals and class attributes, only the ``wanted`` kinds count, as others lead all over it.
    """
    found: dict[int, object] = {}
    for root, enters_data in ((data, True), (code, False)):
        queue, most = deque([root]), len(found) + _MOST_OBJECTS
        while queue and len(found) < most:
            item = queue.popleft()
            if type(item) in _TABLES and not item:
                continue
            if id(item) not in found and _is_entered(type(item), enters_data, enters_iterators):
                found[id(item)] = item
                queue += _held_by(item, wanted)
    return list(found.values())


def _is_entered(kind: type, enters_data: bool, enters_iterators: bool) -> bool:
    if issubclass(kind, _NOT_ENTERED) or (not enters_data and issubclass(kind, Dataset | DataLoader)):
        return False
    # A running iterator cannot be rewound. The user's own class may be a sampler that restarts itself.
    is_running = not enters_iterators and hasattr(kind, "__next__")
    if is_running and not (issubclass(kind, Dataset | Sampler) or is_users_module(kind.__module__)):
        return False
    return all(base.__name__ != "Trainer" for base in kind.__mro__)  # Lightning's or Hugging Face's leads to everything


def _held_by(item: Any, wanted: type | UnionType) -> Iterable[object]:
    kind = type(item)
    if kind is FunctionType:
        others = item.__closure__, item.__defaults__, item.__kwdefaults__
        return [*_narrowed(_globals_of(item), item.__module__, wanted), *others]
    if kind is GeneratorType:
        return inspect.getgeneratorlocals(item).values()
    if issubclass(kind, type):
        return [*_narrowed(list(vars(item).values()), item.__module__, wanted | FunctionType), *item.__bases__]
    return gc.get_referents(item)[: MOST_ITEMS if issubclass(kind, list | tuple | set | deque) else _MOST_ATTRIBUTES]


def attributes_of(value: object) -> dict[str, Any]:
    """Return the dict of an instance's attributes, or an empty one."""
    try:
        attributes = vars(value)
    except Exception:  # a proxy's `__dict__` may be anything, or raise anything
        return {}
    return attributes if issubclass(type(attributes), dict) else {}


def _globals_of(function: FunctionType) -> list[object]:
    """Return the globals that a function names, also as attributes of one of the user's modules."""
    names = list(names_in(function.__code__))
    named = list(map(function.__globals__.get, names))
    modules = [x for x in named if type(x) is ModuleType and is_users_module(x.__name__)]
    return named + [vars(module).get(name) for module in modules for name in names]


def names_in(code: CodeType) -> Iterator[str]:
    """Yield the names of the globals and attributes that some code uses."""
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):  # a comprehension or a lambda
            yield from names_in(inner)


def _narrowed(members: list[object], module: str, kinds: type | UnionType) -> list[object]:
    return members if is_users_module(module) else [x for x in members if issubclass(type(x), kinds)]


def is_users_module(module: str) -> bool:
    """Check whether a module's name belongs to the user's own code, and not to an installed library."""
    path = getattr(sys.modules.get(module), "__file__", None)
    return module == "__main__" or (path is not None and not path.startswith(_LIBRARY_FOLDERS))
