"""Reads the data back out of a matplotlib figure, in the form that E2B's SDKs parse."""

import re
from typing import Any

import numpy
from matplotlib import dates
from matplotlib.collections import PathCollection
from matplotlib.container import BarContainer
from matplotlib.patches import PathPatch, Rectangle, Wedge

Chart = dict[str, Any]

MAX_POINTS = 150_000
UNIT = re.compile(r"\(([^()]+)\)|\[([^\[\]]+)\]")


def describe(figure: Any) -> Chart | None:
    plots = [axes for axes in figure.axes if axes.get_label() != "<colorbar>"]
    if not plots:
        return None
    title = figure.get_suptitle() or None
    if len(plots) > 1:
        return {"type": "superchart", "title": title, "elements": [describe_axes(axes) for axes in plots]}
    chart = describe_axes(plots[0])
    return chart | {"title": chart["title"] or title}


def describe_axes(axes: Any) -> Chart:
    titles = (axes.get_title(side) for side in ("center", "left", "right"))
    return {"title": next(filter(None, titles), None)} | contents(axes)


def contents(axes: Any) -> Chart:
    # Legends are drawn with empty lines, and axhline's are not in data units.
    lines = [line for line in axes.lines if len(line.get_xydata()) and line.get_transform() == axes.transData]
    patches, collections = list(axes.patches), list(axes.collections)

    def only(artists: list[Any], kind: type) -> bool:
        return bool(artists) and all(isinstance(artist, kind) for artist in artists)

    if axes.name != "rectilinear" or axes.images:
        pass
    elif lines and not patches and not collections:
        return points(axes, "line", [(line, line.get_xydata()) for line in lines])
    elif only(collections, PathCollection) and not patches and not lines:
        return points(axes, "scatter", [(dots, dots.get_offsets()) for dots in collections])
    elif only(patches, Wedge) and not lines and not collections:
        return {"type": "pie", "elements": [wedge(patch) for patch in patches]}
    elif only(patches, Rectangle) and not lines and not collections and axes.containers:
        return bars(axes)
    elif only(patches, PathPatch) and lines and not collections:
        return boxes(axes, patches, lines)
    return {"type": "unknown", "elements": []}


def tidy(number: float) -> float:
    """Drops the noise of floating-point arithmetic."""
    return float(f"{number:.12g}")


def name_of(artist: Any, fallback: str) -> str:
    label: str = artist.get_label() or "_"
    return fallback if label.startswith("_") else label


def labels(x: Any, y: Any) -> Chart:
    fields: Chart = {}
    for key, axis in (("x", x), ("y", y)):
        text = axis.get_label_text()
        units = UNIT.findall(text)
        fields[f"{key}_label"] = text or None
        fields[f"{key}_unit"] = "".join(units[-1]) if units else None
    return fields


def scale_of(axis: Any) -> str:
    converter = type(axis.get_converter()).__name__
    if "Date" in converter or "Period" in converter:
        return "datetime"
    return "categorical" if "Category" in converter else str(axis.get_scale())


def values_on(axis: Any, numbers: Any) -> list[Any]:
    """Returns positions on an axis as numbers, or as ISO text if they are times."""
    plain: list[Any] = numbers.tolist()
    if scale_of(axis) != "datetime":
        return plain
    # pandas counts periods, not days, on the axes of a regular time series.
    if freq := getattr(axis, "freq", None) or getattr(axis.axes, "freq", None):
        from pandas import Period

        return [Period(ordinal=int(number), freq=freq).start_time.isoformat() + "Z" for number in plain]
    return [dates.num2date(number).isoformat() if number is not None and number == number else None for number in plain]


def tick_labels(axis: Any) -> list[str]:
    return [label.get_text() for label in axis.get_ticklabels()]


def points(axes: Any, kind: str, series: list[tuple[Any, Any]]) -> Chart:
    if sum(len(xy) for _, xy in series) > MAX_POINTS:
        return {"type": "unknown", "elements": []}
    chart = {"type": kind} | labels(axes.xaxis, axes.yaxis)
    for key, axis in (("x", axes.xaxis), ("y", axes.yaxis)):
        chart[f"{key}_ticks"] = values_on(axis, numpy.asarray(axis.get_ticklocs()))
        chart[f"{key}_tick_labels"] = tick_labels(axis)
        chart[f"{key}_scale"] = scale_of(axis)
    chart["elements"] = [
        {
            "label": name_of(artist, f"Series {number}"),
            "points": list(zip(values_on(axes.xaxis, xy[:, 0]), values_on(axes.yaxis, xy[:, 1]), strict=True)),
        }
        for number, (artist, xy) in enumerate(series, 1)
    ]
    return chart


def wedge(patch: Any) -> Chart:
    # matplotlib computes angles in single precision.
    return {"label": patch.get_label(), "angle": round(float(abs(patch.theta2 - patch.theta1)), 4), "radius": patch.r}


class Categories:
    """Names the positions along an axis."""

    def __init__(self, axis: Any) -> None:
        self.axis = axis
        self.ticks = list(zip(axis.get_ticklocs(), tick_labels(axis), strict=False))
        self.named = scale_of(axis) == "categorical" or type(axis.get_major_locator()).__name__ == "FixedLocator"

    def at(self, position: float) -> str:
        if self.named and self.ticks:
            return min(self.ticks, key=lambda tick: abs(tick[0] - position))[1]
        if scale_of(self.axis) == "datetime":
            return str(dates.num2date(position).isoformat())
        return f"{position:.12g}"


def bars(axes: Any) -> Chart:
    groups = [group for group in axes.containers if isinstance(group, BarContainer)]
    sideways = any(group.orientation == "horizontal" for group in groups)
    # x is always the axis of the categories.
    across, along = (axes.yaxis, axes.xaxis) if sideways else (axes.xaxis, axes.yaxis)
    categories = Categories(across)
    elements = [
        {
            "label": categories.at(bar.get_center()[1 if sideways else 0]),
            "group": name_of(group, f"Group {number}"),
            "value": tidy(bar.get_width() if sideways else bar.get_height()),
        }
        for number, group in enumerate(groups, 1)
        for bar in group
    ]
    return {"type": "bar", "elements": elements} | labels(across, along)


def boxes(axes: Any, patches: list[Any], lines: list[Any]) -> Chart:
    # A box plot begins with a whisker, which runs along the axis of the values.
    whisker = lines[0].get_xydata()
    sideways = len(whisker) == 2 and whisker[0][0] != whisker[1][0]
    place, value = (1, 0) if sideways else (0, 1)
    across, along = (axes.yaxis, axes.xaxis) if sideways else (axes.xaxis, axes.yaxis)
    categories = Categories(across)
    elements = []
    for patch in patches:
        corners = patch.get_path().vertices[:-1]
        left, right = corners[:, place].min(), corners[:, place].max()
        ends: list[float] = []
        crossbars: list[float] = []
        outliers: list[float] = []
        for line in lines:
            xy = line.get_xydata()
            if not left <= xy[:, place].mean() <= right:
                continue
            if line.get_linestyle() == "None":
                if line.get_marker() != "^":  # That one marks the mean.
                    outliers += xy[:, value].tolist()
            elif xy[0, place] == xy[-1, place]:
                ends += xy[:, value].tolist()
            else:
                crossbars.append(xy[0, value])
        if not ends or not crossbars:
            return {"type": "unknown", "elements": []}
        elements.append(
            {
                "label": categories.at((left + right) / 2),
                "min": tidy(min(ends)),
                "first_quartile": tidy(corners[:, value].min()),
                # The two caps, if there are any, are drawn before the median.
                "median": tidy(crossbars[2 if len(crossbars) > 2 else 0]),
                "third_quartile": tidy(corners[:, value].max()),
                "max": tidy(max(ends)),
                "outliers": outliers,
            }
        )
    return {"type": "box_and_whisker", "elements": elements} | labels(across, along)
