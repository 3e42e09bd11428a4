"""Which axes PyTorch's operators index, and which they keep apart."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from piper.frontends.batch_axis.steps import Labels, Lookup, Map, Opaque, Reshape, last
from piper.frontends.pytorch.ops.calls import Input
from piper.frontends.pytorch.sharding.operands import Operands

_Writes = Literal["set", "add"] | None


def describe(call: Operands) -> bool:
    """Adds the operator's steps, and says whether it is one that indexes."""
    name, given, labels = call.name, call.given, call.labels
    result = tuple(range(len(call.result)))
    if name in ("index", "index_put", "unsafe_index"):
        return _advanced(call)
    if given.get("scale_grad_by_freq"):  # it counts the batch's tokens in its backward pass
        call.map(out=(), traits={"verb": "counts along"})
    elif name == "embedding":
        _add(call, {"weight": (None, result[-1]), "indices": result[:-1]}, result, [(0, 1)])
    elif name == "embedding_bag":
        return _equal_bags(call)
    elif name == "take":
        call.map(index=result, out=result, traits={"verb": "selects among"})
    elif name == "index_select":
        [axis] = call.axes("dim")
        _add(call, {"self": call.without([axis]), "index": (axis,)}, result, [(axis, 1)])
    elif name in ("gather", "take_along_dim") and given["dim"] is not None:
        [axis] = call.axes("dim")
        key = "index" if name == "gather" else "indices"
        _add(call, {"self": _beside(call, key, axis), key: result}, result, [(axis, 1)])
    elif name in ("scatter", "scatter_add", "scatter_reduce"):
        [axis] = call.axes("dim")
        table, operands = _beside(call, "index", axis), {"index": labels, "src": labels}
        _add(call, {"self": table} | operands, table, [(axis, 1)], _writes(call))
    elif name in ("index_add", "index_copy", "index_fill", "index_reduce"):
        [axis] = call.axes("dim")
        table, operands = call.without([axis]), {"index": (axis,), "source": labels, "value": ()}
        _add(call, {"self": table} | operands, table, [(axis, 1)], _writes(call))
    else:
        return False
    return True


def _equal_bags(call: Operands) -> bool:
    """Adds the steps of an `embedding_bag` on a matrix of indices, flattened with offsets from `arange`."""
    program, offsets, (bags, _) = call.program, call.value("offsets"), call.result
    maker = next((each for each in program.tape.operations if offsets in each.outputs), None)
    if maker is None or maker.name != "arange":
        return False
    start, size = (maker.payload.arguments.get(key) for key in ("start", "step"))
    if start != 0 or not size or call.shape("indices") != (bags * size,):
        return False
    inputs = [call.value("weight")]
    for key in filter(call.has, ("indices", "per_sample_weights")):
        by_bag = program.value((bags, size))
        program.add(Reshape(), [call.value(key)], [by_bag])
        inputs.append(by_bag)
    labels = ((None, None), *[("bags", None)] * (len(inputs) - 1))
    program.add(Map(labels, (("bags", None),), verb="selects among"), inputs, call.outputs[:1])
    program.add(Opaque(), [], call.outputs[1:])  # which only its backward pass reads
    return True


def _beside(call: Operands, key: str, axis: int) -> Labels:
    """The table's labels. Along another axis, indices that are fewer than its entries take a slice."""
    sizes = enumerate(zip(call.shape(), call.shape(key), strict=True))
    may_broadcast = call.name == "take_along_dim"
    return call.without([axis, *(at for at, (a, b) in sizes if a != b and not may_broadcast)])


def _writes(call: Operands) -> _Writes:
    adds = call.name.endswith("_add") or call.given.get("reduce") in ("add", "sum")
    keeps = call.given.get("include_self", True)
    return "add" if (adds and keeps) or call.given.get("accumulate") else "set"


def _add(
    call: Operands,
    operands: Mapping[str, Labels],
    out: Labels,
    indices: Sequence[tuple[int, int]],
    writes: _Writes = None,
) -> None:
    keys = [key for key in operands if call.has(key)]
    labels = [last(operands[key], len(call.shape(key))) for key in keys]
    _add_values(call, list(map(call.value, keys)), labels, out, indices, writes)


def _add_values(
    call: Operands,
    values: Sequence[int],
    labels: Sequence[Labels],
    out: Labels,
    indices: Sequence[tuple[int, int]],
    writes: _Writes,
) -> None:
    is_linear = not writes or len(values) > len(indices) + 1
    added = ((0, len(values) - 1) if writes else (0,)) if is_linear else ()
    reduces: Any = "other" if writes == "set" else "sum"
    rule = Map(tuple(labels), (out,), reduces, added, verb="selects among")
    lookup = Lookup(rule, tuple((axis, position, -1) for axis, position in indices), writes)
    call.program.add(lookup, values, call.outputs, call.settings())


def _advanced(call: Operands) -> bool:
    """Adds the step of `x[i, :, j]`, read or written."""
    program, labels = call.program, call.labels
    listed = enumerate(call.given["indices"])
    given = {axis: call.tensor(each) for axis, each in listed if isinstance(each, Input)}
    picked = tuple(
        ("picked", number) for number in range(max(len(program.shapes[v]) for v in given.values()))
    )
    first, others = min(given), tuple(axis for axis in labels if axis not in given)
    place = first if max(given) - first + 1 == len(given) else 0
    read: Labels = (*others[:place], *picked, *others[place:])
    table = call.without(given)
    values = [call.value("self"), *given.values()]
    value_labels = [table, *(last(picked, len(program.shapes[value])) for value in given.values())]
    indices = [(axis, position) for position, axis in enumerate(given, 1)]
    if not call.has("values"):
        _add_values(call, values, value_labels, read, indices, None)
        return True
    written = last(read, len(call.shape("values")))
    _add_values(
        call,
        [*values, call.value("values")],
        [*value_labels, written],
        table,
        indices,
        _writes(call),
    )
    return True
