"""Adds JSON, tables, chart data and saved images to what IPython displays."""

import datetime
import functools
import importlib.util
import json
import math
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from IPython.core.formatters import BaseFormatter
from IPython.display import display

DATA = "application/vnd.hutch.data+json"
CHART = "application/vnd.hutch.chart+json"

# Past either bound a result goes without its structured form.
MAX_VALUES = 500_000
MAX_BYTES = 8 << 20


class TooLarge(Exception):
    pass


def as_json(value: Any) -> Any:
    """Returns value in JSON's types, or None if it is too large or holds itself."""
    left = MAX_VALUES

    def convert(item: Any) -> Any:
        nonlocal left
        if (left := left - 1) < 0:
            raise TooLarge
        kind = type(item)
        if item is None or kind.__name__ in ("NAType", "NaTType", "MaskedConstant"):
            return None
        if isinstance(item, float):
            return float(item) if math.isfinite(item) else None
        if isinstance(item, str | int):
            return item
        if isinstance(item, dict):
            return {str(key): convert(member) for key, member in item.items()}
        if isinstance(item, list | tuple | set | frozenset):
            return [convert(member) for member in item]
        if isinstance(item, datetime.date | datetime.time):
            return item.isoformat()
        if kind.__module__ == "numpy" and hasattr(item, "tolist") and kind.__name__ != "datetime64":
            if item.size > left:
                raise TooLarge
            return convert(item.tolist())
        return str(item)

    try:
        converted = convert(value)
        return converted if len(json.dumps(converted)) <= MAX_BYTES else None
    except (TooLarge, RecursionError, ValueError):
        return None


def table(frame: Any) -> Any:
    if frame.size > MAX_VALUES:
        return None
    return as_json({name: column.tolist() for name, column in frame.items()})


def chart(figure: Any) -> Any:
    import hutch_charts

    try:
        return as_json(hutch_charts.describe(figure))
    except Exception:  # The picture is worth having even so.
        return {"type": "unknown", "title": None, "elements": []}


class Structured(BaseFormatter):
    """Formats only the types that are registered with it."""

    print_method = "_repr_hutch_"
    _return_type = (dict,)


def show_saved_images(module: Any) -> None:
    save = module.Image.save

    @functools.wraps(save)
    def save_and_show(image: Any, fp: Any, *args: Any, **kwargs: Any) -> None:
        save(image, fp, *args, **kwargs)
        # A library's own saves, such as matplotlib's, are not the user's.
        caller = sys._getframe(1).f_globals.get("__file__") or ""
        if isinstance(fp, str | bytes | os.PathLike) and "-packages/" not in caller:
            display(image)

    module.Image.save = save_and_show
    module.Image.show = lambda image, title=None: display(image)


def add_cjk_font(module: Any) -> None:
    module.rcParams["font.family"] = ["sans-serif", "WenQuanYi Micro Hei"]


class AfterImport:
    """An import finder that adjusts modules as they are first imported."""

    def __init__(self, hooks: Mapping[str, Callable[[Any], None]]) -> None:
        self.hooks = hooks
        self.finding: set[str] = set()

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self.hooks or name in self.finding:
            return None
        self.finding.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.finding.discard(name)
        if spec is None or spec.loader is None:
            return None
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_adjust(module: ModuleType) -> None:
            execute(module)
            self.hooks[name](module)

        loader.exec_module = execute_and_adjust
        return spec


def install(shell: Any) -> None:
    formatter = shell.display_formatter
    for mime in (DATA, CHART):
        formatter.formatters[mime] = Structured(parent=formatter)
    formatter.active_types = formatter.format_types
    for kind in (list, dict):
        formatter.formatters["application/json"].for_type(kind, as_json)
    for module in ("pandas", "pandas.core.frame"):
        formatter.formatters[DATA].for_type_by_name(module, "DataFrame", table)

    def add_charts(module: Any) -> None:
        # A registration by type would be undone when matplotlib picks its formats.
        module.Figure._repr_hutch_chart_ = chart

    formatter.formatters[CHART].print_method = "_repr_hutch_chart_"
    hooks = {"PIL.Image": show_saved_images, "matplotlib": add_cjk_font, "matplotlib.figure": add_charts}
    sys.meta_path.insert(0, AfterImport(hooks))
