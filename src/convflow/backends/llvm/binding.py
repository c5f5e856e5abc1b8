"""LLVM IR to an object file, by llvmlite.

Run as a script, it does that for another process: llvmlite lets only one thread into LLVM at a time. So it imports
nothing of convflow, which would double the time that it takes to start.
"""

import marshal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from llvmlite import binding


@cache
def target_machine(triple: str, cpu: str, features: str, level: int) -> Any:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    if "+avx512f" in features and binding.llvm_version_info[0] < 22:
        features += ",+evex512"  # without it, those versions have AVX-512's instructions but not its 512-bit registers
    if "vnni" in features:
        features += ",+fast-dpwssd"  # or LLVM would split that instruction in two
    return binding.Target.from_triple(triple).create_target_machine(cpu, features, level, "pic", "small")


@contextmanager
def optimized(text: str, machine: Any) -> Iterator[Any]:
    """Its module, ready for one of llvmlite's target machines."""
    with binding.create_context() as context, binding.parse_assembly(text, context) as module:
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        # The emitters vectorise, unroll and hoist for themselves; only variables and empty blocks need tidying.
        passes = binding.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options()))
        yield module


def object_file(text: str, *description: Any) -> bytes:
    """For the `target_machine` of that description."""
    with optimized(text, machine := target_machine(*description)) as module:
        return bytes(machine.emit_object(module))


if __name__ == "__main__":
    while size := int.from_bytes(sys.stdin.buffer.read(8)):
        reply = marshal.dumps([object_file(*job) for job in marshal.loads(sys.stdin.buffer.read(size))])
        sys.stdout.buffer.write(len(reply).to_bytes(8) + reply)
        sys.stdout.buffer.flush()
