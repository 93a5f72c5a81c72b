"""Finding and replacing the tensors inside objects of the user's own classes."""

from collections import namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch

import explainmetrics as em
from explainmetrics.data.objects import map_object_tensors, tensors_by_path
from tests.support.steps import X, Y, mlp

Fields = namedtuple("Fields", "logits")


class Mixin:
    pass


class MixinFirst(Mixin, Fields):
    """As pytorch-forecasting's outputs are."""


class MixinLast(Fields, Mixin):
    pass


class OwnNew:
    def __new__(cls, logits):
        return super().__new__(cls)


class Single(Mixin, tuple):
    def __new__(cls, logits):
        return super().__new__(cls, [logits])


class Namespace(OwnNew, Mixin, SimpleNamespace):
    def __init__(self, logits):
        self.logits = logits


@dataclass(frozen=True, slots=True)
class Frozen(Mixin):
    logits: torch.Tensor


@pytest.mark.parametrize(
    "make", [Fields, MixinFirst, MixinLast, Single, Namespace, Frozen, lambda x: torch.return_types.max([x, x])]
)
def test_a_copy_keeps_the_class_and_leaves_the_original(make):
    original = make(torch.tensor(1))
    changed = map_object_tensors(original, torch.neg)
    assert type(changed) is type(original)
    assert [{x.item() for _, x in tensors_by_path(value)} for value in (original, changed)] == [{1}, {-1}]


class OwnAttributes(dict):
    def __init__(self, **entries):
        super().__init__(**entries)
        self.__dict__ = self


class RaisesKeyError(dict):
    __getattr__ = dict.__getitem__


class GivesNone(dict):
    __getattr__ = dict.get


def test_a_copy_of_a_dict_that_is_its_own_attributes_is_so_too():
    original = OwnAttributes(x=torch.tensor(1))
    changed = map_object_tensors(original, torch.neg)
    assert (original.x, original["x"], changed.x, changed["x"]) == (1, 1, -1, -1)


@pytest.mark.parametrize("kind", [OwnAttributes, RaisesKeyError, GivesNone])
def test_an_output_may_give_its_entries_as_attributes(kind):
    net = mlp()
    torch.testing.assert_close(em.explain(lambda x: kind(scores=net(x)), X, target=Y), em.explain(net, X, target=Y))
