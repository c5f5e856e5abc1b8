"""Moved to `streaming.opening`."""

from convflow.frontend.streaming.opening import open_stream as open_stream
