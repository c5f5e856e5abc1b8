"""Graphs as text."""

from convflow.ir.graph import Region, Value


def format_region(region: Region) -> str:
    return "\n".join(_lines(region, {}, ""))


def _lines(region: Region, names: dict[Value, str], indent: str) -> list[str]:
    def name(value: Value) -> str:
        return names.setdefault(value, f"%{len(names)}")

    def declare(value: Value) -> str:
        return f"{name(value)}: {value.type}" if value.is_typed else name(value)

    lines = [f"{indent}({', '.join(map(declare, region.inputs))}) {{"]
    lines += [f"{indent}  check {check.condition}" for check in region.checks]
    for node in region.nodes:
        outputs, inputs = ", ".join(map(declare, node.outputs)), ", ".join(map(name, node.inputs))
        lines.append(f"{indent}  {outputs} = {node.op!r} {inputs}  # {node.origin.name}")
        for inner in node.op.regions:
            lines += _lines(inner, names, indent + "  ")
    return [*lines, f"{indent}}} -> {', '.join(map(name, region.outputs))}"]
