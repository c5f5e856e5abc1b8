"""The walker for programs on a GPU. It runs on the host, so it only queues launches, and leaves loads to Python."""

from functools import cache

from convflow.codegen.builder import I64, Function, Index, Reg
from convflow.codegen.walking.walker import Walker
from convflow.ir.executable import INSTRUCTION_WORDS, Descriptor, Opcode, Queued, Status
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
        descriptor, used = self.table.at(here + INSTRUCTION_WORDS, I64), queue.load(I64)
        record = queue.at(used + 1, I64)

        def field(word: Index) -> Reg:
            return self.get(descriptor.load(I64, word))

        record.store(number, Queued.NUMBER)
        record.store(argument_count, Queued.ARGUMENT_COUNT)
        for word in range(Queued.FAULT - Queued.KERNEL):
            record.store(field(word), Queued.KERNEL + word)
        with code.loop(0, argument_count) as index:
            pair = 2 * index + Descriptor.ARGUMENTS
            record.store(field(pair) + field(pair + 1), index + Queued.ARGUMENTS)
        used = used + Queued.ARGUMENTS + argument_count
        queue.store(used)
        following = here + (INSTRUCTION_WORDS + Descriptor.ARGUMENTS) + 2 * argument_count
        with code.when(used >= _FULL):
            self.stop(Status.PAUSED, following)
        self.go_on(following, 1)
