"""Moved to `streaming.report`."""

from convflow.frontend.streaming.report import report_streaming as report_streaming
