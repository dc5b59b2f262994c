"""Draw the theory's figures, and print the numbers behind them."""

import argparse
import time
from importlib import import_module
from pathlib import Path

from experiments import NAMES
from experiments.style import save


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m experiments", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(NAMES)}; by default all")
    parser.add_argument(
        "--out",
        type=Path,
        default=Path(__file__).parent.parent / "docs" / "figures",
        help="the folder for the PNG files; by default docs/figures",
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(NAMES):
        parser.error(f"there is no experiment {min(unknown)!r}; choose from {', '.join(NAMES)}")
    try:
        arguments.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"cannot create {arguments.out}: {error.strerror}")
    for name in arguments.names or NAMES:
        start, path = time.process_time(), arguments.out / f"{name}.png"
        save(import_module(f"experiments.{name}").draw(), path)
        print(f"Wrote {path} in {time.process_time() - start:.0f} s of CPU time")


if __name__ == "__main__":
    main()
