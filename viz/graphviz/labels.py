"""The words in a box: what its nodes do, their tags, and which weights they serve."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from piper.ir.nodes import Devices, Node, carries_data
from piper.ir.tags import Tags, TagValue
from piper.util import printing
from piper.viz.graphviz.folding import Box
from piper.viz.passes import model_tags, tag_order
from piper.viz.wording import spoken

_SHORT_LINE = 14
_KIND_OF_WEIGHT = re.compile(r"\.(weight|bias|kernel|scale|embedding)$")


def span(values: Collection[Any]) -> str:
    """Writes tag values as a range if they are consecutive, and else as a short list."""
    if all(isinstance(value, int) for value in values) and max(values) - min(values) < len(values):
        return "..".join(map(str, dict.fromkeys([min(values), max(values)])))
    return printing.some(sorted(values, key=tag_order), 3)


def tag_values(many: Iterable[Mapping[str, TagValue]]) -> dict[str, set[TagValue]]:
    """Returns the values that each tag takes."""
    values: dict[str, set[TagValue]] = defaultdict(set)
    for tags in many:
        for tag, value in tags.items():
            values[tag].add(value)
    return values


def main_nodes(box: Box) -> list[Node]:
    """Returns the nodes after which a box is named: its compute, without the collectives in between."""
    return [node for node in box if not node.communicates] or box


def activity(box: Box) -> str:
    """Returns the pass or the kind that gives a box its colour. With both B and BI, that is B."""
    return min(node.activity for node in main_nodes(box))


def title(box: Box) -> str:
    """Returns the first line of a box, such as "F 3", "send B 0..7" or "all-reduce"."""
    nodes = main_nodes(box)
    first = nodes[0]
    name = first.name
    numbers = {node.number for node in nodes} - {""}
    if len(numbers) > 1 and not first.label:
        microbatches = {int(number.partition(".")[0]) for number in numbers}
        name = f"{name.removesuffix(first.number).rstrip()} {span(microbatches)}"
    if {node.tags.get("PASS") for node in nodes} == {"B", "BI"}:
        name = re.sub(r"\bBI?\b", "B or BI", name)
    return name


class Labeller:
    """Writes the lines of the boxes of one graph."""

    def __init__(self, nodes: Iterable[Node]) -> None:
        self._tags_of_weight: dict[str, Tags] = {}
        self._updates_on: dict[tuple[Devices, ...], list[str]] = defaultdict(list)
        for node in nodes:
            if node.kind == "update":
                self._updates_on[node.meshes].append(node.id)
            elif node.kind == "compute" and not node.microbatch:
                for weight in node.weights:
                    self._tags_of_weight.setdefault(weight, model_tags(node))
        self._weights_with_tags = Counter(self._tags_of_weight.values())
        self._positions = {weight: at for at, weight in enumerate(self._tags_of_weight)}

    def lines(self, box: Box) -> list[str]:
        nodes = main_nodes(box)
        first, lines = nodes[0], [title(box)]
        if carries_data(first):
            lines += [*self._subject(nodes), printing.size(sum(node.nbytes for node in nodes))]
            lines += [f"in {len(nodes):,} calls"] if len(nodes) > 1 else []
        elif first.communicates:
            lines += [f"{len(nodes)} times"] if len(nodes) > 1 else self._subject(nodes)
        elif first.kind == "update":
            lines += [self._part_of_update(nodes), *_tag_lines(node.tags for node in nodes)]
        else:
            lines += _tag_lines(node.tags for node in nodes)
            if not any(map(model_tags, nodes)):
                lines.append(_weight_names(self._weights(nodes)))
            if any(node.keeps for node in nodes):
                lines.append("recomputed")
        if (first.every or 1) > 1:
            lines.append(f"every {first.every} steps")
        if len(nodes) < len(box):
            lines += _communication_within(box)
        return list(filter(None, lines))

    def _subject(self, nodes: Sequence[Node]) -> list[str]:
        """Says what some communication is for: its layers, and any weights that those do not imply.

        A bucket of several layers has no tag for them, so the tags of its weights count too.
        """
        weights = {name: self._tags_of_weight.get(name, Tags()) for name in self._weights(nodes)}
        counts = Counter(weights.values())
        whole = {tags for tags in counts if tags and counts[tags] == self._weights_with_tags[tags]}
        unexplained = [name for name, tags in weights.items() if tags not in whole]
        tags = [*map(model_tags, nodes), *counts]
        return [*_tag_lines(tags), _weight_names(unexplained)]

    def _weights(self, nodes: Iterable[Node]) -> list[str]:
        """Returns the weights of some nodes, in the model's order."""
        weights = dict.fromkeys(weight for node in nodes for weight in node.weights)
        return sorted(weights, key=lambda weight: self._positions.get(weight, 0))

    def _part_of_update(self, nodes: Sequence[Node]) -> str:
        """Tells apart the parts of an update, such as the gradients' norm and the step itself."""
        parts = {self._updates_on[node.meshes].index(node.id) + 1 for node in nodes}
        most = max(len(self._updates_on[node.meshes]) for node in nodes)
        return f"part {span(parts)} of {most}" if len(parts) < most else ""


def _tag_lines(many: Iterable[Tags]) -> list[str]:
    """Writes the tags and their values, with the stage first. Short ones share a line."""
    values, lines = tag_values(many), [""]
    for tag in sorted(values, key=lambda tag: tag != "PP"):
        if tag not in ("KIND", "PASS", "MB"):
            text = f"{tag}={span(values[tag])}"
            if len(values[tag]) == 1 and len(lines[-1]) + len(text) < _SHORT_LINE:
                lines[-1] = f"{lines[-1]} {text}".lstrip()
            else:
                lines.append(text)
    return lines


def _weight_names(weights: Sequence[str]) -> str:
    """Names weights by their modules: "q_proj +3" for the four matrices of an attention layer."""
    modules = dict.fromkeys(_KIND_OF_WEIGHT.sub("", name) for name in weights)
    # A number says nothing without the list that it is a position in.
    names = [re.sub(r"^.*\.(?=[^.]*[^.\d])", "", module) for module in modules]
    return ", ".join(names) if len(names) <= 2 else f"{names[0]} +{len(names) - 1}"


def _communication_within(box: Box) -> list[str]:
    """Counts the collectives that lie in the box of a pass, and names the rules behind them."""
    within = [node for node in box if node.communicates]
    kinds = Counter(node.kind for node in within if carries_data(node))
    counts = [printing.count(count, spoken(kind)) for kind, count in kinds.items()]
    return [*counts, *dict.fromkeys(f"by {node.rule}" for node in within if node.rule)]
