"""Texts in the formats that datasets have."""

import pyarrow
from pyarrow import parquet


def as_parquet(column):
    stream = pyarrow.BufferOutputStream()
    parquet.write_table(pyarrow.table({"url": ["u"] * len(column), "content": column}), stream)
    return stream.getvalue().to_pybytes()
