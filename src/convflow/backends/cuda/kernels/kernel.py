"""What all GPU kernels share: the calling convention, threads and blocks, shared memory, and index arithmetic.

A kernel takes int64 parameters by value: the address of the fault record, then its launch's arguments. Its grid and
its blocks have one dimension. Indices are int32, and a Python number used as one becomes an int32.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field

from convflow.backends.cuda.ptx import TARGET
from convflow.backends.llvm.abi import FAULT_BIT, Argument
from convflow.backends.llvm.builder import I32, I64, POINTER, U32, U64, Code, Function, Index, Reg, Type, is_number
from convflow.errors import UnsupportedError
from convflow.ir import sizes
from convflow.ir.expressions import Buffer
from convflow.ir.graph import Origin
from convflow.ir.plan import Step
from convflow.ir.sizes import Dim
from convflow.vm.arguments import Address

WARP = 32
MAX_SHARED_BYTES = 48 << 10
MAX_ARGUMENTS = 4096 // 8 - 1
MAX_COUNT = 2**31 - 2**24
"""Of a buffer's elements, or of anything else that an index counts. The rest of int32 is room for overhanging tiles."""

GpuArgument = Dim | Address | Origin


@dataclass(eq=False)
class GpuLaunch(Step):
    """A step of a plan. Its `grid` counts blocks; with none, it only reserves the buffers that it writes."""

    function: Function
    arguments: list[GpuArgument]
    grid: Dim
    threads: int
    flops: Dim
    written: list[Buffer]
    counts: list[Dim]  # what its indices count, besides the elements of its buffers
    origins: list[Origin] = field(default_factory=list)

    def reads(self) -> list[Buffer]:
        buffers = (argument.buffer for argument in self.arguments if isinstance(argument, Address))
        return [buffer for buffer in buffers if buffer not in self.written]

    def writes(self) -> list[Buffer]:
        return self.written


class GpuCode(Code):
    def __init__(self, threads: int, resident_blocks: int = 1) -> None:
        """`resident_blocks` should fit a multiprocessor at once, which limits the registers of a thread."""
        assert threads % WARP == 0 and 0 < threads <= 1024
        super().__init__(TARGET, [])
        self.threads, self._resident_blocks = threads, resident_blocks
        self._arguments: list[GpuArgument] = []
        self._given: dict[tuple[GpuArgument, Type], Reg] = {}
        self._written: dict[Buffer, None] = {}
        self._counts: dict[Dim, None] = {}
        self._shared_bytes = 0
        with self.at_entry():
            self._fault = self.value(POINTER, "addrspacecast ptr addrspace(1) %fault to ptr")
            self.thread = self.call("llvm.nvvm.read.ptx.sreg.tid.x", I32)
            self.block = self.call("llvm.nvvm.read.ptx.sreg.ctaid.x", I32)

    def index(self, index: Index) -> Reg:
        return index if isinstance(index, Reg) else self.constant(I32, index)

    # Arguments

    def argument(self, source: GpuArgument, type: Type = I32) -> Reg:
        """Equal sources share a parameter. An address gives a pointer."""
        if (source, type) not in self._given:
            if source not in self._arguments:
                self._arguments.append(source)
            name = f"%a{self._arguments.index(source)}"
            with self.at_entry():
                self._given[source, type] = (
                    self.value(POINTER, f"addrspacecast ptr addrspace(1) {name} to ptr")
                    if isinstance(source, Address)
                    else Reg(self, I64, name).to(type)
                )
        return self._given[source, type]

    def size(self, size: Dim) -> Index:
        return size if isinstance(size, int) and size in (0, 1) else self.argument(size)

    def count(self, count: Dim) -> Index:
        """A size that no buffer bounds: the host checks it against `MAX_COUNT`."""
        self._counts[count] = None
        return self.size(count)

    def address(self, buffer: Buffer, offset: Dim = 0, written: bool = False) -> Reg:
        """Buffers that are never asked for as `written` are loaded through the read-only cache."""
        if written:
            self._written[buffer] = None
        return self.argument(Address(buffer, offset))

    # Index arithmetic

    def divide(self, index: Index, divisor: Dim) -> tuple[Index, Index]:
        """The quotient and remainder of an index that is not negative, with no division on the GPU."""
        if isinstance(index, int) and (isinstance(divisor, int) or not index):
            return divmod(index, max(divisor, 1)) if isinstance(divisor, int) else (0, 0)
        if divisor == 1:
            return index, 0
        # With m = 2^62 // d + 1, n * m / 2^62 exceeds n / d by less than 1 / d for all n and d below 2^31.
        factor = self.argument(2**62 // sizes.maximum(divisor, 1) + 1, U64)
        wide = self.index(index).to(U32).to(U64)
        quotient = ((wide * (factor >> 32) + (wide * (factor & 0xFFFFFFFF) >> 32)) >> 30).to(I32)
        return quotient, index - quotient * self.size(divisor)

    def coordinates(self, index: Index, shape: Sequence[Dim]) -> list[Index]:
        """Of a row-major index. The first is not wrapped."""
        found: list[Index] = []
        for size in reversed(shape[1:]):
            index, rest = self.divide(index, size)
            found.insert(0, rest)
        return [index, *found] if shape else []

    def offset(self, coordinates: Sequence[Index], strides: Sequence[Dim]) -> Index:
        total: Index = 0
        for coordinate, stride in zip(coordinates, strides, strict=True):
            if stride != 0 and not is_number(coordinate, 0):
                total = coordinate * self.size(stride) + total
        return total

    # Working together

    def shared(self, type: Type, count: int) -> Reg:
        """An array for the block, aligned to 16 bytes, whose contents start undefined."""
        name, size = f"@shared{self._shared_bytes}", -(-count * type.lanes * type.bits // 128) * 16
        self._shared_bytes += size
        assert size and self._shared_bytes <= MAX_SHARED_BYTES
        self._declarations[f"{name} = internal addrspace(3) global [{size} x i8] undef, align 16"] = None
        with self.at_entry():
            return self.value(POINTER, f"addrspacecast ptr addrspace(3) {name} to ptr")

    def barrier(self) -> None:
        """Every thread of the block must reach this very one."""
        self.call("llvm.nvvm.barrier0", None)

    def exchange(self, value: Reg, lane_bits: Index) -> Reg:
        """The value of the lane whose number differs in these bits. The whole warp must take part."""
        if value.type.bits == 64:
            bits = value.bits_as(U64)
            low, high = (self.exchange(half.to(U32), lane_bits).to(U64) for half in (bits, bits >> 32))
            return (low | high << 32).bits_as(value.type)
        word = value.bits_as(I32) if value.type.bits == 32 else value.to(I32)
        other = self.call("llvm.nvvm.shfl.sync.bfly.i32", I32, -1, word, lane_bits, WARP - 1)
        return other.bits_as(value.type) if value.type.bits == 32 else other.to(value.type)

    def load_vector(self, pointer: Reg, type: Type) -> Reg:
        """In one instruction, so the address must be a multiple of the vector's size."""
        return self.value(type, f"load {type}, {pointer}, align {type.lanes * type.bits // 8}")

    def store_vector(self, pointer: Reg, value: Reg) -> None:
        self.do(f"store {value}, {pointer}, align {value.type.lanes * value.type.bits // 8}")

    def report_fault(self, origin: Origin, index: Reg, size: Reg) -> None:
        """Record an index that is out of range, unless another has been. The thread goes on, as barriers need."""
        mark = self.argument(origin, I64) | FAULT_BIT
        pair = self.value(I64, f"cmpxchg {self._fault}, i64 0, {mark} monotonic monotonic")
        with self.when(self.member(pair, 1)):
            self._fault.store(index, Argument.FAULT_INDEX)
            self._fault.store(size, Argument.FAULT_SIZE)

    # Finishing

    def _parameter(self, source: GpuArgument) -> str:
        if not isinstance(source, Address):
            return "i64"
        buffer = source.buffer
        may_change = buffer in self._written or buffer.borrowed or buffer.address != 0
        return "ptr addrspace(1)" + " noalias readonly" * (not may_change)

    def finish(self, family: str, foreign: bool = True, is_optimized: bool = True) -> Function:
        parameters = [f"{self._parameter(source)} %a{number}" for number, source in enumerate(self._arguments)]
        body = "\n".join([*self._entry, *self._lines, "ret void"])
        rest = f"({', '.join(['ptr addrspace(1) %fault', *parameters])}) convergent nounwind {{\n{body}\n}}\n"
        rest += "\n".join(self._declarations)
        bounds = f'!"maxntidx", i32 {self.threads}, !"minctasm", i32 {self._resident_blocks}'
        name = f"{family}_{hashlib.sha256(f'{bounds}{rest}'.encode()).hexdigest()[:24]}"
        notes = f"!nvvm.annotations = !{{!0}}\n!0 = !{{ptr @{name}, {bounds}}}\n"
        return Function(name, f"define ptx_kernel void @{name}{rest}\n{notes}")

    def launch(self, family: str, blocks: Dim, flops: Dim) -> GpuLaunch:
        if len(self._arguments) > MAX_ARGUMENTS:
            raise UnsupportedError(
                f"a fused kernel needs {len(self._arguments)} arguments, but a GPU takes {MAX_ARGUMENTS}; "
                "run this model with device='cpu'"
            )
        counts = [*self._counts, blocks]
        return GpuLaunch(self.finish(family), self._arguments, blocks, self.threads, flops, [*self._written], counts)
