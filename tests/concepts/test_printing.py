"""A printed report fits a terminal, leads with what to read, and ends with its findings."""

from dataclasses import replace

import pytest

from explainmetrics import TCAVReport, TCAVRow

NAN = float("nan")
ROW = TCAVRow("body", 3, "logo", 1.0, 0.0, 0.2, 0.9, 2.64, 1e-5, 2e-5, True, 29, 0.5, True, NAN, NAN, NAN, 2.2, 3.04)
CONTROL = replace(ROW, concept="control", effect=0.1, p_adjusted=0.4, significant=False, specific=False)


def text_of(*rows):
    return " ".join(str(TCAVReport(list(rows))).split())


def test_the_effect_comes_first_and_the_findings_last():
    text = text_of(ROW, CONTROL)
    assert text.startswith("Layer body target concept effect verdict score samples")
    assert "3 logo +2.6 [+2.2, +3.0] specific 1.00 29" in text
    assert text.endswith("1 of 2 rows is significant, and 1 specific. By effect, 'logo' speaks for class 3 (+2.6).")


def test_an_impact_takes_the_lead():
    text = text_of(replace(ROW, impact=-0.31, impact_low=-0.4, impact_high=-0.2))
    assert "logo -0.31 [-0.40, -0.20] +2.6" in text
    assert "By impact, 'logo' speaks against class 3 (-0.31). The effect has the other sign" in text


@pytest.mark.parametrize(("impact", "low", "high"), [(0.3, 0.2, 0.4), (-0.1, -0.3, 0.1)])
def test_signs_that_do_not_clearly_differ_get_no_remark(impact, low, high):
    assert text_of(replace(ROW, impact=impact, impact_low=low, impact_high=high)).endswith(f"class 3 ({impact:+.2f}).")


def test_a_regressions_impact_keeps_its_digits():
    assert "+4.0e-05 [+3.0e-05, +5.1e-05]" in text_of(replace(ROW, impact=4e-5, impact_low=3e-5, impact_high=5.1e-5))


def test_without_a_finding_or_a_test():
    assert text_of(CONTROL).endswith("That does not show that none is used.")
    fixed = replace(CONTROL, effect=NAN, p_adjusted=NAN, accuracy=NAN)
    assert "concept score magnitude samples" in text_of(fixed)
    assert text_of(fixed).endswith("may be chance.")


@pytest.mark.parametrize("impact", [NAN, -0.5])
@pytest.mark.parametrize("letter", ["x", "x ", "稀"])
def test_long_names_and_large_figures_fit_80_columns(letter, impact):
    names = {"layer": "l" * 200, "target": letter * 90, "impact": impact, "impact_low": impact, "impact_high": impact}
    rows = [replace(CONTROL, **names, concept=f"{letter * 90}{n}", effect=-1e9, effect_low=-999.0) for n in range(2)]
    rows[0] = replace(rows[0], significant=True)
    lines = str(TCAVReport(rows, ["A note. " * 40])).splitlines()
    assert max(len(line) + line.count("稀") for line in lines) <= 80
    assert len({line for line in lines if "…" in line}) == 2
