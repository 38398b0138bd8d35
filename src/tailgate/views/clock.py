"""Times in the zone that the reader chose. One that was made up is not shown."""

from datetime import datetime, tzinfo

from tailgate.diagnosis.made_up_times import is_made_up
from tailgate.store.moments import zone_name

_NO_TIME = "no time"


def time_of_day(moment: datetime, zone: tzinfo) -> str:
    return _NO_TIME if is_made_up(moment) else f"{moment.astimezone(zone):%H:%M:%S}"


def day_and_time(moment: datetime, zone: tzinfo) -> str:
    return _NO_TIME if is_made_up(moment) else f"{moment.astimezone(zone):%Y-%m-%d %H:%M:%S}"


def period(start: datetime, end: datetime, zone: tzinfo) -> str:
    first, last = start.astimezone(zone), end.astimezone(zone)
    day = "" if first.date() == last.date() else f"{last:%Y-%m-%d} "
    return f"{first:%Y-%m-%d %H:%M:%S} to {day}{last:%H:%M:%S} {zone_name(zone)}"
