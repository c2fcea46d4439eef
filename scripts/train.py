"""The same as `nodulenet train`, as a file for torchrun to start."""

import sys

from nodulenet.cli import run

if __name__ == "__main__":
    run(["train", *sys.argv[1:]])
