"""Plans the arena: buffers whose lives do not overlap share a slot, which grows to the largest of them."""

from collections import defaultdict

from convflow.ir.expressions import Buffer
from convflow.ir.plan import Plan, Repeat, Step
from convflow.ir.sizes import nominal


def assign_slots(plan: Plan) -> dict[Buffer, int]:
    """Outputs have slots of their own, since their memory may be handed to the caller."""
    slots = {buffer: slot for slot, (buffer, _) in enumerate(plan.outputs)}
    born, dies = _lifetimes(plan.steps)
    capacity = [0] * len(slots)
    free: list[int] = []
    freed_at: defaultdict[int, list[int]] = defaultdict(list)
    released = 0
    for buffer, birth in born.items():
        if buffer in slots:
            continue
        for time in range(released, birth):
            free += freed_at.pop(time, [])
        released = birth
        need = max(nominal(buffer.count) * buffer.dtype.itemsize, 1)
        # The nearest in size; of equals, the one freed last, which is likeliest to be in the cache.
        slot = min(
            reversed(free), key=lambda slot: max(capacity[slot] / need, 2 * need / capacity[slot] - 1), default=None
        )
        if slot is None:
            slot = len(capacity)
            capacity.append(need)
        else:
            free.remove(slot)
        slots[buffer], capacity[slot] = slot, max(capacity[slot], need)
        freed_at[dies[buffer]].append(slot)
    return slots


def _lifetimes(steps: list[Step]) -> tuple[dict[Buffer, int], dict[Buffer, int]]:
    born: dict[Buffer, int] = {}
    dies: dict[Buffer, int] = {}
    clock = 0

    def visit(steps: list[Step]) -> None:
        nonlocal clock
        for step in steps:
            start = clock = clock + 1
            for buffer in step.writes():
                born.setdefault(buffer, clock)
            dies.update(dict.fromkeys([*step.reads(), *step.writes()], clock))
            for block in step.blocks():
                visit(block)
            if isinstance(step, Repeat):
                # What a loop uses from outside, it needs again on the next trip.
                dies.update({buffer: clock for buffer, birth in born.items() if birth < start < dies[buffer]})

    visit(steps)
    return born, dies
