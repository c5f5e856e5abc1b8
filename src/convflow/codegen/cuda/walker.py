"""The walker for programs on a GPU. It runs on the host, so it only queues launches, and leaves loads to Python."""

from functools import cache

from convflow.codegen.builder import I64, Function, Reg
from convflow.codegen.walking.walker import Walker
from convflow.ir.executable import Opcode, Queued, Status
from convflow.target import Target

_FULL = 1024  # words; few enough that the GPU soon has work, and that a timeout is noticed


def queue_words(most_arguments: int) -> int:
    return 1 + _FULL + Queued.ARGUMENTS + most_arguments


@cache
def queueing_walker(target: Target) -> Function:
    """`Status walk(int64 *table, int64 *registers, int64 *queue)`"""
    return _QueueingWalker(target).emit()


class _QueueingWalker(Walker):
    def execute(self, opcode: Opcode, here: Reg, a: Reg, b: Reg, c: Reg) -> None:
        if opcode == Opcode.LOAD:
            self.stop(Status.NEEDS_HOST, here)
        elif opcode not in (Opcode.STORE, Opcode.RUN_LOOP):  # a GPU's table has neither
            super().execute(opcode, here, a, b, c)

    def launch(self, here: Reg, number: Reg, argument_count: Reg) -> None:
        code, queue = self.code, self.arguments
        used = queue.load(I64)
        record = queue.at(used + 1, I64)
        record.store(number, Queued.NUMBER)
        record.store(argument_count, Queued.ARGUMENT_COUNT)
        for word in range(Queued.FAULT - Queued.KERNEL):
            record.store(self.field(here, word), Queued.KERNEL + word)
        following = self.copy_arguments(here, argument_count, record.at(Queued.ARGUMENTS, I64))
        used = used + Queued.ARGUMENTS + argument_count
        queue.store(used)
        with code.when(used >= _FULL):
            self.stop(Status.PAUSED, following)
        self.go_on(following, 1)
