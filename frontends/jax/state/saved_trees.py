"""Finds a model's weights and its optax state among the leaves of a tree that other code has made.

The tree may be a dict, a `TrainState` or the state of NNX's objects. They differ in what stands before the
model's paths, in whether linen's `params` is among those, and in whether leaves are boxed.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path

from piper.errors import CheckpointError
from piper.frontends.state.expressions import NamedTensor
from piper.frontends.state.file_layout import FileKind, FileLayout, Matches, match_names
from piper.ir.regions import Array
from piper.util import printing

_BOXES = ("value", "raw_value")
_OPTIMIZERS = ("opt_state", "optimizer_state")
_MOMENTS = ("mu", "nu", "trace")
"""The fields of optax's states that have the model's own structure."""

_Path = tuple[str, ...]


def _bare(name: str) -> _Path:
    """A dotted path without the parts in which such trees differ."""
    parts = [part for part in name.split(".") if part not in ("", "params")]
    while parts and parts[-1] in _BOXES:
        parts.pop()
    return tuple(parts)


def _by_root(keys: Iterable[str], names: Iterable[str]) -> dict[_Path, dict[str, str]]:
    """For each place in the tree below which some of the `keys` lie: their names there."""
    by_bare: dict[_Path, list[str]] = defaultdict(list)
    for key in keys:
        by_bare[_bare(key)].append(key)
    roots: dict[_Path, dict[str, str]] = defaultdict(dict)
    for name in names:
        path = _bare(name)
        for start in range(len(path) + 1):
            for key in by_bare.get(path[start:], ()):
                rivals = [name, *filter(None, [roots[path[:start]].get(key)])]
                roots[path[:start]][key] = max(
                    rivals, key=lambda n: (f".{n}".endswith(f".{key}"), n)
                )
    return roots


def _only_best(roots: Collection[_Path], rank: Callable[[_Path], object], what: str) -> _Path:
    first, *others = sorted(roots, key=rank)  # type: ignore[arg-type]
    if tied := [root for root in others if rank(root) == rank(first)]:
        places = printing.some([".".join(root) for root in (first, *tied)])
        raise CheckpointError(
            f"The saved tree has {what} in several places: {places}.\n"
            'Save those to train under the keys "params" and "opt_state".'
        )
    return first


def _is_within(path: _Path, root: _Path) -> bool:
    return path[: len(root)] == root


def _is_of_optimizer(path: _Path) -> bool:
    return not set(path).isdisjoint(_OPTIMIZERS)


def find_weights(keys: Collection[str], names: Collection[str]) -> dict[str, str]:
    """The names of those `keys` that the tree has. Of several copies of them, it takes the outermost."""
    roots = {
        root: found
        for root, found in _by_root(keys, names).items()
        if not _is_of_optimizer(root) and set(root[-1:]).isdisjoint(_MOMENTS)
    }
    if not roots:
        return {}
    most = max(map(len, roots.values()))
    best = _only_best(
        [root for root, found in roots.items() if 2 * len(found) >= most],
        lambda root: (len(root), root[-1:] != ("model",), -len(roots[root])),
        "the model's weights",
    )
    # The kinds of variable that `nnx.split` parts may be saved side by side.
    weights, paths = dict(roots[best]), list(map(_bare, names))
    for root, found in roots.items():
        if found.keys().isdisjoint(weights) and len(found) == sum(
            _is_within(p, root) for p in paths
        ):
            weights |= found
    return weights


def find_optimizer(
    keys: Collection[str], names: Collection[str]
) -> tuple[dict[str, str], list[str]]:
    """The names of those `keys` of an optax state that the tree has, and of the rest of its own state."""
    roots = _by_root(keys, names)
    best = (
        _only_best(roots, lambda root: -len(roots[root]), "an optimizer's state") if roots else ()
    )
    found = roots.get(best, {})
    taken, paths = set(found.values()), ((name, _bare(name)) for name in names)
    return found, [
        name
        for name, path in paths
        if name not in taken and (_is_of_optimizer(path) or (best and _is_within(path, best)))
    ]


class TreeLayout(FileLayout):
    """The `FileLayout` of a JAX model, which also finds its weights in a saved tree."""

    def __init__(
        self, arrays: Mapping[str, Array], others: Sequence[str], export: Callable[[Path], None]
    ) -> None:
        """`others` are the model's leaves that are no weights, such as its random streams."""
        super().__init__(arrays, dict.fromkeys(arrays, ()), export)
        self._others = others

    def match(self, tensors: Mapping[str, NamedTensor], kind: FileKind) -> Matches:
        if kind != "pytree":
            return super().match(tensors, kind)
        found = find_weights([*self.arrays, *self._others], tensors)
        matches = match_names(
            tensors, {name: key for key, name in found.items() if key in self.arrays}
        )
        # Only a leaf within the model's own subtree is one that the model lacks.
        roots = {_root_of(name, key) for key, name in found.items()}
        roots -= {root for root in roots if any(_holds_more(root, name) for name in tensors)}
        taken = set(found.values())
        matches.ignored = [
            f"^{re.escape(tensor.name)}$"
            for name, tensor in tensors.items()
            if name not in matches.keys and (name in taken or not name.startswith(tuple(roots)))
        ]
        return matches


def _root_of(name: str, key: str) -> str:
    """What stands before the model's own path in a name, with linen's `params`."""
    parts, remaining = name.split("."), len(_bare(name)) - len(_bare(key))
    root = ""
    for part in parts[:-1]:
        if part != "params" and not remaining:
            break
        root, remaining = f"{root}{part}.", remaining - (part != "params")
    return root


def _holds_more(root: str, name: str) -> bool:
    """Whether this leaf shows `root` to be that of a whole training state, and not of the model alone."""
    path = _bare(name.removeprefix(root))
    return name.startswith(root) and (_is_of_optimizer(path) or path == ("step",))
