"""An account of the rows that preparing a data set loses."""

from abreast.data.source import Record
from abreast.errors import InputError
from abreast.log import count, logger


def account(name: str, records: list[Record], targets: list[tuple[int, int]], cause: str) -> None:
    """`targets` counts each record's before and after `cause`. A `name` says that these are all its records."""
    barren = [record.where for record, (old, _) in zip(records, targets, strict=True) if not old]
    emptied = [record.where for record, (old, new) in zip(records, targets, strict=True) if old and not new]
    shortened = sum(0 < new < old for old, new in targets)
    where, rows = name or "This step", count(len(records), "row")
    if name and len(barren) + len(emptied) == len(records):
        if emptied:
            raise InputError(f"{name}: {cause} leaves nothing to learn in any of its {rows}. Raise max_length.")
        raise InputError(f"{name}: none of its {rows} has a token to learn. Check the labels.")
    if emptied:
        logger.warning(
            f"{where}: {cause} leaves nothing to learn in {len(emptied):,} of {rows} (the first is {emptied[0]}), "
            "which are left out. Raise max_length to keep them."
        )
    if barren:
        logger.warning(f"{where}: there is no token to learn in {len(barren):,} of {rows} (the first is {barren[0]}).")
    if name and shortened:
        logger.info(f"{name}: {cause} shortens {count(shortened, 'row')}.")
