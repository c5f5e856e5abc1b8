"""What a model may ask for. Each limit lies far above real models, and docs/limits.md states them all."""

import gc
import time
from collections.abc import Iterator
from contextlib import contextmanager

from convflow.errors import LimitError
from convflow.stopping import StopCondition
from convflow.system import host

MAX_NODES = 2_000_000
"""With every call replaced by its function's nodes."""
MAX_NESTING = 30
"""Of branches and loops. Protobuf itself reads no ONNX file that nests much deeper."""
MAX_SWITCH_NESTING = 1000
"""Of the predicates that must all hold for a tensor to be alive. They become branches that follow each other."""
MAX_COPIES = 4096
"""Of one node's branches or loop, beyond one for each tensor. Open ranks and sizes can double them at every step."""
MAX_CALL_DEPTH = 64
MAX_PIECES = 1 << 16
"""That one node cuts a tensor into."""
MAX_UNSTORED_BYTES = 2 << 30
"""Of the tensors that loading makes, beyond what the files hold: sparse, filled up, or read more than once."""
MAX_RANK = 32
"""Some of NumPy's functions take no more."""
MAX_TENSOR_BYTES = 1 << 40
"""Of a tensor whose shape the model fixes."""
MAX_FOLDED_BYTES, FOLDED_PER_STORED_BYTE = 256 << 20, 64
"""Of all folded constants: so many, and so many more for each byte that they come from. The rest is left to the run."""

SEE_LIMITS = "see docs/limits.md"
_BYTES_BETWEEN_LOOKS, _RESERVE_BYTES = 4 << 20, 32 << 20
_SECONDS_BETWEEN_LOOKS, _MOST_UNTOUCHED = 0.02, 16


class _ContainerMemoryError(MemoryError):
    pass


_unseen_bytes = 0


def require_memory(size: int) -> bool:
    """Call before allocating. In a container the allocation would succeed, and its use would kill the process.

    Returns whether memory is so scarce that the pages should be touched at once, since only then do they count.
    """
    global _unseen_bytes
    _unseen_bytes += size
    if _unseen_bytes < _BYTES_BETWEEN_LOOKS:
        return False
    _unseen_bytes, spare = 0, host.spare_bytes()
    if spare is not None and size + _RESERVE_BYTES > spare:
        raise _ContainerMemoryError(f"the container's memory limit leaves {max(spare - _RESERVE_BYTES, 0):,} bytes")
    return spare is not None and size * _MOST_UNTOUCHED > spare


def require_room(size: int, purpose: str) -> None:
    """As `require_memory`, for a copy of a user's input."""
    try:
        require_memory(size)
    except MemoryError as error:
        raise LimitError(f"{purpose} needs {size:,} bytes, but {error}; use a smaller input") from None


class _ContainerFull(StopCondition):
    """For memory that grows by many small objects."""

    _looked = 0.0

    def is_due(self) -> bool:
        if (now := time.perf_counter()) - self._looked < _SECONDS_BETWEEN_LOOKS:
            return False
        self._looked, spare = now, host.spare_bytes()
        return spare is not None and spare < _RESERVE_BYTES // 2

    def error(self) -> Exception:
        return _ContainerMemoryError("the container's memory limit is all but reached")


def cause_of(error: MemoryError) -> str:
    return f" ({error})" if isinstance(error, _ContainerMemoryError) else ""


class Allowance:
    """The bytes that loading one model may still allocate."""

    def __init__(self) -> None:
        self.left = MAX_UNSTORED_BYTES
        self._files: set[object] = set()

    def credit(self, file: object, size: int) -> None:
        """What a file holds may be read once for free."""
        self.left += 0 if file in self._files else size
        self._files.add(file)

    def spend(self, size: int, purpose: str) -> None:
        self.left -= size
        if self.left < 0:
            raise LimitError(
                f"with the {size:,} bytes of {purpose}, its tensors take over {MAX_UNSTORED_BYTES:,} bytes more "
                f"than its files hold; {SEE_LIMITS}"
            )
        require_memory(2 * size)  # as read, and as an array


@contextmanager
def within_means(task: str) -> Iterator[None]:
    """For whatever exhausts Python's stack or the memory without passing a stated limit."""
    try:
        with _ContainerFull():
            yield
    except RecursionError:
        raise LimitError(f"the model is nested too deeply to {task}; {SEE_LIMITS}") from None
    except MemoryError as error:
        raise LimitError(f"there is not enough memory to {task} the model{cause_of(error)}; {SEE_LIMITS}") from None


@contextmanager
def without_collecting() -> Iterator[None]:
    """Nearly all that reading or compiling a model allocates lives to its end, so collecting would only take time."""
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
