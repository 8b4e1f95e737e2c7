"""Starts ipykernel with what E2B's SDKs expect of it.

No data library is imported here, which keeps the template's snapshot small.
"""

import gc
import os
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

# A kernel that nobody types into needs no debugger or completer, and they would
# double its start and its memory. None makes an import fail.
UNUSED = ("debugpy", "jedi")
sys.modules.update(dict.fromkeys(UNUSED))  # type: ignore[arg-type]

import hutch_display  # noqa: E402
import zmq  # noqa: E402
from ipykernel.iostream import OutStream  # noqa: E402
from ipykernel.ipkernel import IPythonKernel  # noqa: E402
from ipykernel.kernelapp import IPKernelApp  # noqa: E402
from traitlets.config import Config  # noqa: E402

CHUNK = 1 << 20


class ChunkedStream(OutStream):
    """Sends output in messages of a bounded size, and waits for each full one."""

    held = 0

    def write(self, string: str) -> int:
        if not isinstance(string, str):
            raise TypeError(f"write() argument must be str, not {type(string).__name__}")
        for start in range(0, len(string), CHUNK):
            self.held += super().write(string[start : start + CHUNK]) or 0
            if self.held >= CHUNK:
                self.held = 0
                self.flush()
        return len(string)


def reseed() -> None:
    """Parts this process's shared generators from those of its copies."""
    random.seed()
    if tempfile := sys.modules.get("tempfile"):
        vars(tempfile)["_name_sequence"] = None
    if ssl := sys.modules.get("ssl"):
        ssl.RAND_add(os.urandom(48), 48.0)
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if sympy_random := sys.modules.get("sympy.core.random"):
        sympy_random.seed()
    if cv2 := sys.modules.get("cv2"):
        cv2.setRNGSeed(random.getrandbits(31))
    if torch := sys.modules.get("torch"):
        torch.seed()


@contextmanager
def set_up(setup: dict[str, Any]) -> Iterator[None]:
    """Does around a cell what hutch-guest asked for."""
    if setup.get("seed"):
        reseed()
    for name in setup.get("unset", ()):
        os.environ.pop(name, None)
    os.environ.update(setup.get("set", {}))
    once: dict[str, str] = setup.get("once", {})
    saved = {name: os.environ.get(name) for name in once}
    try:
        os.environ.update(once)
        yield
    finally:
        for name, value in saved.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


class Kernel(IPythonKernel):
    async def execute_request(self, stream: Any, ident: Any, parent: dict[str, Any]) -> None:
        with set_up(parent["metadata"].get("hutch", {})):
            await super().execute_request(stream, ident, parent)


class App(IPKernelApp):
    def _bind_socket(self, socket: Any, port: int) -> Any:
        if socket.type == zmq.PUB:
            # Wait for a slow reader. By default, output would be dropped.
            socket.setsockopt(zmq.XPUB_NODROP, 1)
        return super()._bind_socket(socket, port)


def main() -> None:
    config = Config()
    config.HistoryManager.enabled = False
    config.InteractiveShell.colors = "NoColor"
    # Otherwise a pager would swallow the answer to `name?`.
    config.InteractiveShell.display_page = True
    config.PlainTextFormatter.max_seq_length = 0
    config.Kernel._execute_sleep = 0.0
    app = App.instance(config=config, kernel_class=Kernel, outstream_class="__main__.ChunkedStream")
    app.initialize(["-f", sys.argv[1]])
    for name in UNUSED:
        del sys.modules[name]
    hutch_display.install(app.shell)
    # The first cell loads much that later ones need.
    app.shell.run_cell("None", silent=True)
    app.shell.display_formatter.format(0)
    # The collector would otherwise touch, and so copy, every page of a restored kernel.
    gc.collect()
    gc.freeze()
    app.start()


if __name__ == "__main__":
    main()
