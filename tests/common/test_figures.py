from xml.etree import ElementTree

import matplotlib
import pytest
from matplotlib.figure import Figure

from tnl.common.figures import panels

pytestmark = pytest.mark.filterwarnings("error::UserWarning")  # of a missing glyph, or of a layout that collapsed


def draw(path, labels, caption="caption"):
    """The lines of text in the figure, from its SVG."""
    with matplotlib.rc_context({"svg.fonttype": "none"}), panels(path / "figure.svg", 1, caption) as [axis]:
        for label in labels:
            axis.plot([1, 2], [1, 1000], label=label)
        axis.set(yscale="log", title=labels[0][:20])
    return ["".join(text.itertext()) for text in ElementTree.parse(path / "figure.svg").findall(".//{*}text")]


@pytest.mark.parametrize("name", ["cost_$5_vs_$10", "$x^2$", r"a\$b", "_first", "bücher <1> & 50%"])
def test_a_name_is_drawn_as_typed_in_the_legend_the_title_and_the_caption(tmp_path, name):
    texts = draw(tmp_path, [name, "other"], caption=name)
    assert texts.count(name) == 3
    assert not any("mathdefault" in text for text in texts), "the powers of ten are still formulas"


def test_characters_that_the_font_lacks_are_spelt_out_and_not_drawn_as_boxes(tmp_path):
    assert {r"\u6570\u636e", r"a\tb"} <= set(draw(tmp_path, ["数据", "a\tb"]))


def test_long_and_many_names_stay_inside_the_figure(tmp_path, monkeypatch):
    figures, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda self, *a, **k: figures.append(self) or save(self, *a, **k))
    labels = [f"{index} {'W' * 150}" for index in range(9)]
    texts = draw(tmp_path, labels, caption="runs/" * 60)
    assert all(label in "".join(texts) for label in [*labels, "runs/" * 60])
    [figure] = figures
    drawn = figure.get_tightbbox()
    assert min(drawn.min) >= 0
    assert all(drawn.max <= figure.get_size_inches())
