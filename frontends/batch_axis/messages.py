"""What the user is told of work that mixes the batch's rows."""

from dataclasses import replace

from piper.frontends.batch_axis.kinds import Cause, Objection
from piper.frontends.batch_axis.steps import Step

_MEANT = (
    'If each microbatch is meant to see only its own rows, give capture across_rows="microbatch".'
)
_WHOLE_OR_MEANT = f'For the result of the whole batch, give capture across_rows="batch". {_MEANT}'
_WEIGHTS = (
    "Tell capture how the microbatches combine: loss_weight=lambda batch: <what the loss divides "
    'by>, loss_weight="sum" to add them up, or loss_weight="mean" to average them as they are.'
)
_WEIGHTS_OR_WHOLE = f'{_WEIGHTS} For exactly the whole batch\'s loss, give it across_rows="batch".'
_REPAIRS = {
    Cause.MIXES: (
        "Keep what belongs together in one row, such as a pair in two arrays of the batch. "
        f"{_WHOLE_OR_MEANT} If an array's entries are not one for each row, as images may not be, "
        "collate each microbatch by itself and give capture piper.Microbatches([...])."
    ),
    Cause.LENGTH: (
        "Divide by the length itself, as a mean does, or pass other numbers that depend on it in the "
        f"batch. {_WHOLE_OR_MEANT}"
    ),
    Cause.POOLS: _WEIGHTS_OR_WHOLE,
    Cause.REUSES: _WEIGHTS_OR_WHOLE,
}


def refusal(objection: Objection, microbatches: int) -> str:
    """The error's text for an objection that makes splitting the batch wrong."""
    if objection.cause is Cause.SAME_NOISE:
        return (
            f"The loss {objection.text}, so each of its {microbatches} pieces would get the same noise.\n"
            "Take the key from piper.rng(), which is new for every step and microbatch, or give each "
            "row a seed of its own in the batch."
        )
    if objection.cause is Cause.MADE_UP_GRADIENT:
        return (
            f"The custom backward{objection.step.at} gives a gradient that does not follow from the loss, "
            f"and that would count once for each of {microbatches} pieces."
            "\nAdd that term to the loss instead."
        )
    return (
        f"The loss {objection.text}, so the mean of its {microbatches} pieces would not be the loss of the "
        f"whole.\n{_REPAIRS[objection.cause]}"
    )


def not_a_mean(step: Step, microbatches: int) -> str:
    return (
        f"The loss has a term that is not a mean over the batch{step.at}, such as a sum, so the mean of "
        f"its {microbatches} pieces would not be the loss of the whole.\nDivide every sum by the batch's "
        f"length or by a count of its tokens. Or: {_WEIGHTS}"
    )


def not_a_sum(step: Step, microbatches: int) -> str:
    """The error's text for a loss that is no sum, under `loss_weight="sum"`."""
    return (
        f"The loss has a term{step.at} that is not a sum over the batch, such as a mean, a constant or a "
        f'penalty on the weights, and loss_weight="sum" would count it once for each of '
        f"{microbatches} pieces.\n"
        "Make every term a mean and leave loss_weight out (with transformers, leave out "
        "num_items_in_batch too), or scale this one by the rows that the loss is given, as in "
        "term * len(x) / batch_size."
    )


def added_means(step: Step, microbatches: int) -> str:
    return (
        f'The loss is a mean over the batch{step.at}, and loss_weight="sum" adds up that of each '
        f"microbatch, which gives about {microbatches} times the whole batch's."
        f"\nLeave loss_weight out. {_MEANT}"
    )


def loss_warning(objection: Objection) -> str:
    """The warning's text for a loss that is taken per microbatch."""
    if objection.cause is Cause.POOLS:
        text = (
            f"has a term on an inner layer's statistics{objection.step.at}, such as a balance loss"
        )
        objection = replace(objection, text=text)
    if objection.cause is Cause.UNKNOWN:
        return (
            f"The loss {objection.text}. If that mixes rows, it is taken per microbatch, and differs from "
            'the whole batch\'s.\npiper.check tells which; capture(..., across_rows="microbatch") ends '
            "this warning."
        )
    return (
        f"The loss {objection.text}. That is taken per microbatch, so it differs from the whole batch's."
        f"\n{_WHOLE_OR_MEANT}"
    )


def other_numbers(step: Step) -> str:
    """The warning's text for a step that Python has set up from the sizes of all rows."""
    return (
        f"In a microbatch, {step.name}{step.at} gets other numbers or sizes for a row than in the whole "
        "batch, as it would from max(lengths). So the loss may differ from the whole batch's.\n"
        f"piper.check tells whether it does. {_MEANT}"
    )


def result_warning(label: str, objection: Objection) -> str:
    return (
        f"The result {label} {objection.text}. That is taken per microbatch, so it may differ from "
        f"the whole batch's.\nReturn the rows' own values, and reduce them yourself. {_MEANT}"
    )
