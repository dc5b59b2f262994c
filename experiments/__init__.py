"""The theory's figures. From the checkout, run ``python -m experiments [NAME ...]``.

To add one, write a module with ``draw() -> Figure`` and put its name in `NAMES`.
"""

NAMES = (
    "approximation",
    "depth",
    "rademacher",
    "risk",
)
