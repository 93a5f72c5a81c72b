"""LaTeX tables. They need no package, and use booktabs' rules if it is loaded."""

import textwrap
import unicodedata
from collections.abc import Sequence

from explainmetrics.plots.tables import Cell, Table

_MOST_COLUMNS = 4  # the number of columns with intervals that fit a page of the article class
_COMMANDS = {
    **{letter: f"\\{letter}" for letter in "&%$#_{}"},
    **{letter: f"{{{letter}}}" for letter in "-`'"},  # braces prevent ligatures
    **{letter: f"${letter}$" for letter in "<>|"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    '"': "''",
    "\N{MINUS SIGN}": "$-$",
    "\N{EN DASH}": "--",
    "\N{MULTIPLICATION SIGN}": r"$\times$",
    "±": r"$\pm$",
    "↑": r"$\uparrow$",
    "↓": r"$\downarrow$",
    "†": r"\dag{}",
}
_GREEK = dict(
    zip(
        "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ",
        [
            "alpha",
            "beta",
            "gamma",
            "delta",
            "epsilon",
            "zeta",
            "eta",
            "theta",
            "iota",
            "kappa",
            "lambda",
            "mu",
            "nu",
            "xi",
            "pi",
            "rho",
            "sigma",
            "tau",
            "upsilon",
            "phi",
            "chi",
            "psi",
            "omega",
            "Gamma",
            "Delta",
            "Theta",
            "Lambda",
            "Xi",
            "Pi",
            "Sigma",
            "Phi",
            "Psi",
            "Omega",
        ],
        strict=True,
    )
)
_ACCENTS = dict(
    zip("\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327", "`'^~=u.\"rHvc", strict=True)
)
_PLAIN = "ßøØæÆłŁœŒ—…"


def latex_table(table: Table, caption: str | None, label: str | None) -> str:
    """Return the source of a ``table`` float. Many columns with intervals are split into vertically stacked blocks."""
    names, columns = range(table.text_columns), range(table.text_columns, len(table.header))
    with_details = sum(any(row[column].detail for row in table.rows) for column in columns)
    blocks = -(-with_details // _MOST_COLUMNS) or 1
    width = -(-len(columns) // blocks)
    lines = [r"\begin{table}", r"\centering\small\setlength{\tabcolsep}{4pt}"]
    lines += ["".join(rf"\providecommand{{\{rule}rule}}{{\hline}}" for rule in ("top", "mid", "bottom"))]
    lines += [rf"\caption{{{escaped(f'{_as_sentence(caption)} {table.caption}' if caption else table.caption)}}}"]
    if label is not None:
        if not all(letter.isalnum() or letter in ":-_./" for letter in label) or not label.isascii():
            raise ValueError(f"`label` may hold letters, digits and ':-_./', as in 'tab:scores'; got {label!r}.")
        lines.append(rf"\label{{{label}}}")
    lines += [r"\smallskip", rf"\begin{{tabular}}{{{'l' * len(names)}{'c' * width}}}", r"\toprule"]
    for start in range(0, len(columns), width):
        shown = [*names, *columns[start : start + width]]
        lines += [r"\midrule"] * (start > 0)
        lines += [_line([_title(table.header[column]) for column in shown]), r"\midrule"]
        for number, row in enumerate(table.rows):
            lines += [r"\midrule"] * (number == table.references)
            lines.append(_line([_text(row[column]) for column in shown]))
            if any(details := [escaped(row[column].detail) for column in shown]):
                lines.append(_line([rf"\scriptsize{{{x}}}" if x else "" for x in details]))
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", r"\end{table}", ""])


def escaped(text: str) -> str:
    """Escape text for LaTeX. A character that pdfLaTeX lacks shows as its code point there, and as is in LuaLaTeX."""
    text = unicodedata.normalize("NFC", " ".join(text.split()))
    # A single hyphen is safe, and reads better bare.
    return "".join(x if x == "-" and text[n + 1 : n + 2] != "-" else _escaped_letter(x) for n, x in enumerate(text))


def _escaped_letter(letter: str) -> str:
    base, *accents = list(unicodedata.normalize("NFD", letter))
    if letter in _COMMANDS:
        return _COMMANDS[letter]
    if letter in _GREEK:
        return f"$\\{_GREEK[letter]}$"
    if not letter.isprintable():
        return ""
    if letter.isascii() or letter in _PLAIN:
        return letter
    if base.isascii() and base.isalpha() and len(accents) == 1 and accents[0] in _ACCENTS:
        return f"\\{_ACCENTS[accents[0]]}{{{base}}}"
    return rf"{{\ifdefined\Umathchar {letter}\else[U+{ord(letter):04X}]\fi}}"


def _title(cell: Cell) -> str:
    """Return the LaTeX of a header cell, on several lines if it is long."""
    lines = textwrap.wrap(cell.text, 16, break_on_hyphens=False) if " " in cell.text else []
    lines = [escaped(line) for line in lines or _split_at_underscore(cell.text)]
    lines[-1] += f"~{escaped(cell.mark)}" * bool(cell.mark)
    return lines[0] if len(lines) == 1 else r"\shortstack{" + r"\\".join(rf"\strut {line}" for line in lines) + "}"


def _split_at_underscore(text: str) -> list[str]:
    """Split a long name into two lines at its last underscore."""
    head, joint, tail = text.rpartition("_")
    return [head + joint, tail] if head and len(text) > 14 else [text]


def _text(cell: Cell) -> str:
    text = escaped(cell.text)
    text = rf"\textbf{{{text}}}" if cell.is_bold else text
    return text + (rf"\rlap{{\textsuperscript{{{escaped(cell.mark)}}}}}" if cell.mark else "")


def _line(cells: Sequence[str]) -> str:
    line = " & ".join(cells) + r" \\"
    return "{}" + line if line[0] in "[*(" else line  # or the previous command would parse it as an option


def _as_sentence(text: str) -> str:
    """Add a full stop to a caption that ends without punctuation, since our own sentences follow it."""
    text = text.rstrip()
    return text if text.endswith(tuple(".!?:;。")) else f"{text}."
