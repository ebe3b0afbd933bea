"""The page of `clanker eval --lengths`: a plot of the bound, and a heat map of retrieval."""

from collections.abc import Sequence

from clanker.evaluation.lengths import DEPTHS
from clanker.monitoring.charts import Line, heat_map, line_chart
from clanker.monitoring.report import chart_grid, page
from clanker.serialization.tables import Table


def render_lengths(name: str, results: Sequence[Table]) -> str:
    line = Line(name, [(result["length"], result["nelbo"]) for result in results])
    charts = [line_chart("The bound, nats per token", [line], "context length", log_x=True)]
    tried = [result for result in results if "retrieval" in result]
    if asked := {f"{result['length']:,}": result["retrieval"] for result in tried}:
        by_depth = list(zip(*asked.values(), strict=True))
        depths = [f"{depth:.0%}" for depth in DEPTHS]
        charts.append(
            heat_map("Pass keys found, by depth and length", list(asked), depths, by_depth)
        )
    return page(name, chart_grid(charts))
