"""A summary of the records that a program wrote, which decides how they are read next."""

from sectorfs.wire.messages import Message
from sphered.records.dialects import Dialect


class OutputShape(Message, frozen=True):
    """What an attempt's records look like. records.plan.format_of sums these up for a stage."""

    records: int = 0  # that were written one by one
    size: int = 0  # of every record; 0 if they differ
    text: bool = True  # every record ends with a newline
    multiline: bool = False  # some record has another newline in it
    unframed: bool = False  # some bytes came with no word of where their records end
    form: str = ""  # of a part that is not plain UTF-8: see records.results.form_of
    dialect: Dialect | None = None  # if they are the rows of a table
    key: tuple[int, ...] = ()  # the columns, from 0, that they were shuffled by
    doubtful_header: bool = False  # what was taken for their header may be a row of data
    key_form: str = ""  # "utf-8" or "8-bit", if some of their keys are not ASCII
