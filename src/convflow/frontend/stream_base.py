"""Moved to `streaming.base`."""

from convflow.frontend.streaming.base import Stream as Stream
from convflow.frontend.streaming.base import StreamRequest as StreamRequest
