"""Running the snippets of one page of the manual."""

import io
import re
from functools import partial

import matplotlib.pyplot as plt
import pytest

from tests.support.processes import ROOT

SNIPPET = re.compile(r"```python\n(.*?)```(?:\n\n```text\n(.*?)```)?", re.S)
NUMBER = re.compile(r"(?<![\w.])(?:\$-\$|[-+])?\d+(?:\.\d*)?(?:e[-+]\d+)?%?")


def snippets_of(page):
    """Each snippet's code, and the output that the page shows below it."""
    return SNIPPET.findall((ROOT / page).read_text("utf-8"))


def check_page(page):
    """Each snippet must print the words that the page shows, and its numbers up to what the hardware changes."""
    names = {"__name__": "snippet"}
    for number, (code, shown) in enumerate(snippets_of(page), 1):
        assert not re.search(r"^(from|import) (quickstart|stamped|photographs)", code, re.M), "it must run anywhere"
        names["print"] = partial(print, file=(printed := io.StringIO()))
        exec(compile(code, f"{page}, snippet {number}", "exec"), names)
        assert words_of(printed.getvalue()) == words_of(shown), printed.getvalue()
        assert numbers_in(printed.getvalue()) == pytest.approx(numbers_in(shown), rel=0.1, abs=0.1), printed.getvalue()
    plt.close("all")


def words_of(output):
    return re.sub(r"-{3,}", "", NUMBER.sub(" # ", output)).split()


def numbers_in(output):
    return [float(x.replace("$", "").replace("%", "e-2")) for x in NUMBER.findall(output)]
