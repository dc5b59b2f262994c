"""The ways to write a number in one cell. To support another, add a line to `_NOTATIONS`."""

from __future__ import annotations

import math
import re
import unicodedata

DAYS = "days"
"""The unit of durations, and of times of day, which are the time since midnight."""
CURRENCY = (
    r"(?:[A-Z]{0,2}\$|[€£¥₹₩₽₺₪]|USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|SEK|NOK|DKK|PLN|kr|zł|Kč|Rp)"
)
SECONDS_A_DAY = 86400

_SIGNS = str.maketrans("−–—’", "---'")
_UNIT = r"(?![eE]$)(?:[^\W\d_]|°)(?:[^\W\d]|[/.°]){0,9}(?:(?<=m)[23])?"
# For each decimal mark, the usual notation: a sign, a currency, digits in groups, and a unit.
_NUMBER = {
    mark: re.compile(
        rf"'?(?P<open>\()?(?P<sign>[+-])?(?:(?P<currency>{CURRENCY}) *(?P<inner>[+-])?)?"
        rf"(?P<whole>[1-9]\d{{0,2}}(?P<group>[{other} '])(?:\d{{3}}(?P=group))*\d{{3}}"
        rf"|[1-9]\d?(?:[{other}]\d\d)+[{other}]\d{{3}}|\d*)"
        rf"(?:[{mark}](?P<fraction>\d*))?(?P<exponent>[eE][+-]?\d+)?(?P<trailing>-)?"
        rf"(?:(?<=\d) *(?P<unit>%|{CURRENCY}|{_UNIT}))?(?(open)\))"
    )
    for mark, other in (".,", ",.")
}
# Other notations, and how to rewrite each in the usual one.
_NOTATIONS = [
    (re.compile(pattern), rewritten)
    for pattern, rewritten in (
        (rf"({CURRENCY}) *-+", r"\g<1>0"),  # $ - is an accountant's zero
        (rf"-+ *({CURRENCY})", r"0\1"),  # - €
        (rf"({CURRENCY}) *\( *(.*?) *\)", r"(\1\2)"),  # $ (5.00) is negative
        (rf"\((.*)\) *(%|{CURRENCY})", r"(\1\2)"),  # (5,00) €
        (r"(.*\d[.,])-+( *\D*)", r"\g<1>00\2"),  # 5,- € has no cents
        (rf"(.*\d)- *({CURRENCY})", r"-\1\2"),  # 5,00- €
    )
]
_CLOCK = re.compile(
    r"(?:(?P<days>-?\d{1,9}) days?,? ?\+?|(?P<minus>-))?"
    r"(?:(?:(?P<hours>\d{1,9}):(?=\d\d(?::|$| ?[ap])))?(?P<minutes>[0-5]?\d)"
    r"(?::(?P<seconds>[0-5]\d(?:[.,]\d+)?))?(?: ?(?P<half>[ap])\.?m\.?)?)?",
    re.IGNORECASE,
)
_ISO_DURATION = re.compile(r"P(?=.*\d)(?:(\d+)D)?(?:T(?:(\d+)H)?(?:(\d+)M)?(?:(\d+\.?\d*)S)?)?")


def parse_cell(text: str, mark: str) -> tuple[float, str]:
    """Return a cell's value with this decimal mark, or NaN, and its unit."""
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text).translate(_SIGNS)
    text = text.strip()
    if "-" in text or ")" in text:  # every other notation has one of these
        rewritten = (found.expand(new) for old, new in _NOTATIONS if (found := old.fullmatch(text)))
        text = next(rewritten, text)
    if not (match := _NUMBER[mark].fullmatch(text)):
        return clock_days(text), DAYS
    part = match.groupdict("")
    signs = part["open"] + part["sign"] + part["inner"] + part["trailing"]
    if len(signs) > 1 or not (part["whole"] or part["fraction"]):
        return math.nan, ""
    whole = part["whole"] if part["whole"].isdecimal() else re.sub(r"\D", "", part["whole"])
    value = float(f"{whole}.{part['fraction']}{part['exponent']}")
    if "%" in text:
        value /= 100
    unit = DAYS if part["unit"] == "day" else part["currency"] + part["unit"]
    return -value if signs not in ("", "+") else value, unit


def unit_spellings(unit: str) -> set[str]:
    """Return a unit with its singular and plural. ``m`` is not the singular of ``ms``."""
    spellings = {"foot", "feet"} if unit in ("foot", "feet") else {unit}
    for ending in "s", "es", "e", "en":
        if len(singular := unit.removesuffix(ending)) > 1:
            spellings |= {singular, singular + ending}
    return spellings


def clock_days(text: str) -> float:
    """Return ``13:44``, ``1:44 PM``, ``2 days, 1:30:00`` or ``PT90M`` in days, or NaN."""
    if iso := _ISO_DURATION.fullmatch(text):
        days, hours, minutes, seconds = map(float, iso.groups("0"))
        return days + (3600 * hours + 60 * minutes + seconds) / SECONDS_A_DAY
    if not (match := _CLOCK.fullmatch(text)) or not (":" in text or text.endswith(("day", "days"))):
        return math.nan
    days, hours, minutes, seconds = (
        float((match[part] or "0").replace(",", "."))
        for part in ("days", "hours", "minutes", "seconds")
    )
    if match["half"]:
        if hours > 12:
            return math.nan
        hours = hours % 12 + (12 if match["half"] in "pP" else 0)
    return (
        days
        + (-1 if match["minus"] else 1) * (3600 * hours + 60 * minutes + seconds) / SECONDS_A_DAY
    )
