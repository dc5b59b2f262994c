"""What a user may say about a file whose cells do not show it."""

from dataclasses import dataclass
from zoneinfo import ZoneInfo

from dagnorm._common.errors import DagnormError
from dagnorm._common.wording import argument


@dataclass(frozen=True)
class Options:
    """The arguments of `read_table` that every command has as flags. It describes each."""

    header: bool | None = None
    decimal: str | None = None
    dayfirst: bool | None = None
    yearfirst: bool = False
    century: int | None = None
    timezone: str | None = None
    encoding: str | None = None
    sheet: str | None = None

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise DagnormError(f"{argument('decimal')} must be '.' or ',', not {self.decimal!r}.")
        if self.century is not None and self.century not in range(1000, 9900):
            raise DagnormError(
                f"{argument('century')} is the first of the hundred years that two-digit years "
                f"fall in, such as 1900 or 1950, not {self.century!r}."
            )
        try:
            if self.timezone is not None:
                ZoneInfo(self.timezone)
        except (LookupError, ValueError, TypeError, OSError):
            raise DagnormError(
                f"{argument('timezone')} must name a zone, such as UTC or Asia/Tokyo, not "
                f"{self.timezone!r}."
            ) from None
