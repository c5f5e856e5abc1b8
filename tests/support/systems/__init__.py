"""Marks for tests of what only some operating systems have."""

import os
import sys

import pytest

IS_POSIX = os.name == "posix"
posix_only = pytest.mark.skipif(not IS_POSIX, reason="it needs POSIX's fork, signals, pipes, links or file modes")
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux's /proc or cgroups")
IS_UNDER_QEMU = "CONVFLOW_TEST_PEER" in os.environ
