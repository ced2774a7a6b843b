import math
import re

import pytest

from csrun.results.report.charts import Series, line_chart, timeline_chart
from csrun.results.timeline import Span, Timeline


def chart(values, **options):
    return line_chart([Series("loss", "measured", dict(enumerate(values)))], [], **options)


def heights(markup, shape):
    points = re.search(rf'<{shape} points="([^"]*)"', markup)[1]
    return [100 - float(point.split(",")[1]) for point in points.split()]


def test_a_long_curve_stays_small_and_keeps_its_spike():
    markup = chart([10 if step == 7777 else 1 for step in range(20_000)])
    assert len(markup) < 20_000
    assert max(heights(markup, "polygon")) > 90 > 20 > max(heights(markup, "polyline"))


@pytest.mark.parametrize("from_zero", [False, True])
@pytest.mark.parametrize(
    "values", [[0], [5, 5], [-3, -1], [1e-45, 3e38], [-3e38, 3e38], [1, 1 + 2**-23], [2, math.nan, math.inf]]
)
def test_any_values_fit_in_the_plot(values, from_zero):
    markup = chart(values, from_zero=from_zero)
    assert all(0 <= height <= 100 for height in heights(markup, "polyline"))
    assert 2 <= markup.count('class="y"') <= 10
    assert ("not finite" in markup) == (math.inf in values)


def test_a_step_of_very_many_parts_stays_small():
    row = [Span("forward", n, n, n + 0.5) for n in range(20_000)]
    markup = timeline_chart(Timeline(1, {"stage 0": row}))
    assert "waits 50%" in markup
    assert markup.count("<i ") < 1600
    assert 0.4 < markup.count('class="wait"') / markup.count("<i ") < 0.6
