"""Runs a file as a notebook would, with any Python 3: it prints the last value and saves figures in /tmp."""
import ast
import os
import sys
import tempfile
import traceback

# A matplotlib backend whose show() saves what is drawn so far. It marks the
# figures that the code saves itself where hutch will find them.
BACKEND = """
import os, sys
from matplotlib.backends.backend_agg import FigureCanvasAgg

SEARCHED = (os.getcwd(), "/tmp")

class FigureCanvas(FigureCanvasAgg):
    def print_figure(self, name, *args, **kwargs):
        path = os.path.abspath(str(name))
        if os.path.dirname(path) in SEARCHED and path.lower().endswith((".png", ".jpg", ".jpeg", ".webp")):
            self.figure.hutch_saved = True
        return super().print_figure(name, *args, **kwargs)

def show(*args, **kwargs):
    if "hutch_cell" in sys.modules:  # A child process inherits only the backend.
        sys.modules["hutch_cell"].save_figures()
"""
saved = 0


def picture_path() -> str:
    global saved
    saved += 1
    return "/tmp/figure-%d-%03d.png" % (os.getpid(), saved)


def save_figures() -> None:
    plt = sys.modules.get("matplotlib.pyplot")
    if plt:
        for figure in map(plt.figure, plt.get_fignums()):
            if not hasattr(figure, "hutch_saved"):
                figure.savefig(picture_path(), bbox_inches="tight")
        plt.close("all")


def display(value: object) -> None:
    png = getattr(value, "_repr_png_", None)
    data = png() if png and not isinstance(value, type) else None
    if isinstance(data, bytes):
        with open(picture_path(), "wb") as file:
            file.write(data)
    elif value is not None:
        print(repr(value))


def run(path: str) -> None:
    main = type(sys)("__main__")
    main.__file__ = path
    sys.modules["hutch_cell"], sys.modules["__main__"] = sys.modules["__main__"], main
    with open(path, "rb") as file:
        source = file.read()
    tree = compile(source, path, "exec", ast.PyCF_ONLY_AST)
    assert isinstance(tree, ast.Module)
    last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
    exec(compile(tree, path, "exec"), vars(main))
    if isinstance(last, ast.Expr):
        display(eval(compile(ast.Expression(last.value), path, "eval"), vars(main)))
    save_figures()


with tempfile.TemporaryDirectory() as folder:
    with open(os.path.join(folder, "hutch_backend.py"), "w") as backend:
        backend.write(BACKEND)
    sys.path.append(folder)
    os.environ["MPLBACKEND"] = "module://hutch_backend"
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), folder]))
    del sys.argv[0]
    try:
        run(sys.argv[0])
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals is globals():
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        sys.exit(1)
