"""Uses hutch through E2B's stock Python SDK: a file, a command, a pause, and the file again."""
import os
import sys

from e2b import Sandbox


def main() -> None:
    if not os.environ.get("E2B_DOMAIN"):
        sys.exit('Point the SDK at your server first: eval "$(hutch env)"')
    with Sandbox.create(allow_internet_access=False) as sandbox:
        sandbox.files.write("words.txt", "pear\napple\nfig\n")
        sandbox.commands.run("sort words.txt >sorted.txt")
        sandbox.pause()
        resumed = Sandbox.connect(sandbox.sandbox_id)
        print(resumed.files.read("sorted.txt"), end="")


if __name__ == "__main__":
    main()
