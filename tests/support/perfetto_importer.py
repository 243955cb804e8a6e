"""Reads a trace with Perfetto's own trace processor, which TEST_TRACE_PROCESSOR names."""

import io
import os

from perfetto.trace_processor import TraceProcessor, TraceProcessorConfig
from perfetto_model import Slice

PROGRAM = os.environ.get("TEST_TRACE_PROCESSOR")

COMPLAINTS = "SELECT name FROM stats WHERE value > 0 AND severity != 'info'"
SLICES = """
SELECT slice.*, track.name AS track, process.name AS process
FROM slice JOIN track ON track.id = slice.track_id JOIN track AS process ON process.id = track.parent_id
ORDER BY slice.id
"""
DETAILS = """
SELECT slice.id, key, int_value, string_value FROM slice JOIN args USING (arg_set_id) WHERE key GLOB 'debug.*'
"""


def import_slices(data):
    config = TraceProcessorConfig(bin_path=PROGRAM)
    with TraceProcessor(io.BytesIO(data), config=config) as processor:
        assert [row.name for row in processor.query(COMPLAINTS)] == []
        slices = {
            row.id: Slice(
                row.process, row.track, row.category, row.name, row.ts, row.depth, {}, row.ts + row.dur
            )
            for row in processor.query(SLICES)
        }
        for row in processor.query(DETAILS):
            _, *groups, name = row.key.split(".")
            details = slices[row.id].details
            for group in groups:
                details = details.setdefault(group, {})
            details[name] = row.string_value if row.int_value is None else row.int_value
        for row in processor.query("SELECT slice_out, slice_in FROM flow"):
            slices[row.slice_out].points_to.append(slices[row.slice_in])
    return list(slices.values())
