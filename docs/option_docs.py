"""A Sphinx extension that describes every option of a public name, also those that it only forwards.

Each option is described once in the source. An entry takes what it lacks from its base classes, and from the names
that its docstring links to. An option that is described nowhere is a warning, and so fails the build.
"""

import inspect
import re

from sphinx.ext.napoleon import GoogleDocstring
from sphinx.util.logging import getLogger

import explainmetrics
from explainmetrics import callbacks, functional

PUBLIC = {name: getattr(module, name) for module in (explainmetrics, functional, callbacks) for name in module.__all__}
FIELD = re.compile(r"^:(?:param|ivar) (\w+): .*(?:\n +\S.*)*", re.M)
LINK = re.compile(r":(?:class|func):`~?(?:[\w.]+\.)?(\w+)`")
FORWARDED = ("kwargs", "options")


def sources_of(documented):
    """Return the docstrings that may describe an object's options, nearest first."""
    mro = getattr(documented, "__mro__", [documented])
    queue, docstrings = [x for x in mro if x.__module__.startswith("explainmetrics")], []
    for item in queue:  # the list grows during the loop
        docstrings.append(docstring := inspect.cleandoc(item.__doc__ or ""))
        forwarded_to = re.split(r"^ +(?:kwargs|options):", docstring, flags=re.M)[-1]
        queue += [PUBLIC[name] for name in LINK.findall(forwarded_to) if name in PUBLIC and PUBLIC[name] not in queue]
    return docstrings


def describe_options(app, what, name, documented, options, lines):
    if what not in ("class", "function") or not (old := list(FIELD.finditer(text := "\n".join(lines)))):
        return
    if not any(field[0].startswith(":param") for field in old):  # a result, which users do not construct
        return
    fields = {}
    for docstring in reversed(sources_of(documented)):
        converted = str(GoogleDocstring(docstring, app.config))
        fields |= {field[1]: field[0] for field in FIELD.finditer(converted) if field[0].startswith(":param")}
    names = [x for x in inspect.signature(documented).parameters if x not in FORWARDED]
    if missing := [x for x in names if x not in fields]:
        getLogger(__name__).warning("%s does not describe %s", name, ", ".join(missing))
    described = [fields[x] for x in names if x in fields]
    if "kwargs" in inspect.signature(documented).parameters:
        described.append(":param kwargs: Passed to ``torchmetrics.Metric``.")
    parameters = [field for field in old if field[0].startswith(":param")]
    lines[:] = (text[: parameters[0].start()] + "\n".join(described) + text[parameters[-1].end() :]).split("\n")


def setup(app):
    app.connect("autodoc-process-docstring", describe_options, priority=600)  # after napoleon
