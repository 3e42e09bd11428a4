"""Tensor parallelism for the views by strides that a change in place leaves on the tape."""

from dataclasses import replace
from typing import TypeVar

from piper.frontends.pytorch.ops.calls import Layout, ReadView, WriteView
from piper.frontends.tensor_parallel.axes import Axes

View = TypeVar("View", bound=ReadView | WriteView)


def view_axes(payload: ReadView | WriteView) -> Axes:
    """The view's rule. Its labels are the numbers of the base's axes that the view takes whole."""
    base, view = payload.base, payload.view
    places = {axis: _place_in_view(base, view, axis) for axis in range(len(base.size))}
    of_base = tuple(None if place is None else axis for axis, place in places.items())
    by_place = {place: axis for axis, place in places.items()}
    of_view = tuple(by_place.get(place) for place in range(len(view.size)))
    if isinstance(payload, ReadView):
        return Axes([of_base], [of_view])
    return Axes([of_base, of_view], [of_base])


def _place_in_view(base: Layout, view: Layout, axis: int) -> int | None:
    """The view's axis that runs through all of this axis of the base, if no other moves along that."""
    step, length = base.stride[axis], base.size[axis] * base.stride[axis]

    def inner_axes(layout: Layout) -> list[tuple[int, int, int]]:
        """Those that move within one run of the base's axis: (stride, size, place), outermost first."""
        axes = zip(layout.stride, layout.size, range(len(layout.size)), strict=True)
        return sorted((each for each in axes if each[1] > 1 and each[0] % length), reverse=True)

    if length == step or not (in_view := inner_axes(view)):
        return None
    if sum((size - 1) * stride for stride, size, _ in inner_axes(base)) >= length:
        return None
    (stride, size, place), *others = in_view
    reach = (view.offset - base.offset) % length + sum((n - 1) * each for each, n, _ in others)
    return place if size * stride == length and stride % step == 0 and reach < stride else None


def local_view(payload: View, axis: int, ways: int) -> View:
    """The same view of one device's part of that axis of the base."""
    base, view = payload.base, payload.view
    length = base.size[axis] * base.stride[axis]

    def shrunk(distance: int) -> int:
        runs, rest = divmod(distance, length)
        return runs * length // ways + rest

    def local(layout: Layout, cut_axis: int | None) -> Layout:
        size = tuple(n // ways if at == cut_axis else n for at, n in enumerate(layout.size))
        return Layout(size, tuple(map(shrunk, layout.stride)), shrunk(layout.offset - base.offset))

    return replace(
        payload, base=local(base, axis), view=local(view, _place_in_view(base, view, axis))
    )
