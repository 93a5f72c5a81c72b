"""Self-contained HTML pages. The template escapes everything that they show."""

import base64
import io
from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined, Template
from numpy.typing import NDArray
from PIL import Image

from explainmetrics.core.files import write_bytes
from explainmetrics.core.types import FilePath
from explainmetrics.plots.bars import BarChart
from explainmetrics.plots.curves import COLOURS, Chart
from explainmetrics.plots.pictures import Picture, PictureValues, outlined, overlaid, tints
from explainmetrics.plots.tables import Table

_LOSSLESS_UP_TO = 64  # side length up to which single pixels matter, so PNG is used instead of JPEG
_OVERRIDES = {code: f"[U+{code:X}]" for code in (0x202D, 0x202E)}


class Section(NamedTuple):
    """A collapsible section of a page. Each gallery is a title and its named rows of captioned pictures."""

    title: str
    text: Sequence[str] = ()
    tables: Sequence[Table] = ()
    galleries: Sequence[tuple[str, Mapping[str, Sequence[tuple[str, Picture]]]]] = ()
    is_folded: bool = False
    charts: Sequence[Chart] = ()
    bar_charts: Sequence[BarChart] = ()


def page(title: str, sections: Sequence[Section], path: FilePath | None) -> str:
    """Return a complete HTML document, and write it to ``path`` if given."""
    text = _template().render(title=title, sections=sections, is_whole=True)
    if path is not None:
        write_bytes(path, text.encode(errors="replace"))
    return text


def fragment(sections: Sequence[Section]) -> str:
    """Return an HTML fragment for a notebook. All sections but the first start collapsed."""
    folded = [section._replace(is_folded=number > 0) for number, section in enumerate(sections)]
    return _template().render(title="", sections=folded, is_whole=False)


@cache
def _template() -> Template:
    environment = Environment(
        loader=PackageLoader(__package__, "templates"),
        autoescape=True,
        finalize=_without_overrides,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        image_url=_image_url, overlaid=overlaid, outlined=outlined, colours=_colours, points=_points
    )
    return environment.get_template("page.html", globals={"COLOURS": COLOURS})


def _without_overrides(value: object) -> object:
    """Spell out Unicode's direction overrides, which would reverse the text that follows a user's name."""
    return value.translate(_OVERRIDES) if isinstance(value, str) else value


def _image_url(pixels: NDArray[np.uint8]) -> str:
    stream, kind = io.BytesIO(), "png" if max(pixels.shape) <= _LOSSLESS_UP_TO else "jpeg"
    Image.fromarray(pixels).save(stream, kind, quality=90, subsampling=0)
    return f"data:image/{kind};base64,{base64.b64encode(stream.getvalue()).decode()}"


def _colours(shares: PictureValues) -> list[str]:
    """Return a CSS ``#rrggbbaa`` colour for each attribution from -1 to 1."""
    return [f"#{bytes(tint).hex()}" for tint in (255 * tints(shares)).round().astype(np.uint8)]


def _points(line: NDArray[np.uint8]) -> str:
    """Return the ``points`` attribute of an SVG polyline."""
    return " ".join(f"{step + 0.5},{255 - value}" for step, value in enumerate(line.tolist()))
