"""The casts of weights in a joint jaxpr: which there are, and the jaxpr that takes the weights cast."""

from collections.abc import Mapping
from dataclasses import replace

from piper.frontends.jax.jaxpr.equations import Atom, Equation, Var, array_of, struct_of
from piper.frontends.partition.passes import JointGraph
from piper.frontends.partition.weight_casts import find_weight_casts
from piper.ir.regions import Array

_VIEWS = ("broadcast_in_dim", "copy", "reshape", "slice", "split", "squeeze", "transpose")


def is_view(equation: Equation) -> bool:
    """Whether it only picks or arranges the elements of its one operand."""
    return equation.name in _VIEWS and len(equation.inputs) == 1


def _narrows_to(equation: Equation) -> Array | None:
    if equation.name != "convert_element_type":
        return None
    before, after = (array_of(atom.aval) for atom in (*equation.inputs, *equation.outputs))
    is_narrowed = before.dtype == "float32" and after.dtype in ("bfloat16", "float16")
    return replace(after, shape=()) if is_narrowed else None


def weight_casts(joint: JointGraph[Equation, Atom]) -> dict[int, Array]:
    return find_weight_casts(joint, is_view, _narrows_to)


def taking_cast(
    joint: JointGraph[Equation, Atom], casts: Mapping[int, Array]
) -> JointGraph[Equation, Atom]:
    """`joint` with the weights at these positions in a narrower type, and without their casts."""
    if not casts.items() <= weight_casts(joint).items():
        raise ValueError("A weight that is to be given cast is also read as it is.")

    def retyped(atom: Atom, element: Array) -> Var:
        return Var(struct_of(replace(element, shape=tuple(atom.aval.shape))))

    narrow: dict[Atom, Var] = {
        joint.weights[at]: retyped(joint.weights[at], element) for at, element in casts.items()
    }
    instead: dict[Atom, Atom] = dict(narrow)
    statements = []
    for equation in joint.statements:
        source = narrow.get(equation.inputs[0]) if equation.inputs else None
        if source and not is_view(equation):
            instead[equation.outputs[0]] = source
            continue
        outputs = equation.outputs
        if source:
            outputs = [retyped(var, array_of(source.aval)) for var in outputs]
            narrow.update(zip(equation.outputs, outputs, strict=True))
            instead.update(zip(equation.outputs, outputs, strict=True))
        inputs = [instead.get(atom, atom) for atom in equation.inputs]
        statements.append(replace(equation, inputs=inputs, outputs=outputs))
    weights, outputs_now, input_gradients = (
        [instead.get(atom, atom) for atom in atoms]
        for atoms in (joint.weights, joint.outputs, joint.input_gradients)
    )
    return replace(
        joint,
        statements=statements,
        weights=weights,
        outputs=outputs_now,
        input_gradients=input_gradients,
    )
