"""Pipeline schedules in torch's CSV format, as the installed torch dumps them and as people save them."""

import csv
import re
from itertools import groupby

import pytest

import piper
from piper import chain, load_strategy, place, recipe, split, stages, where
from piper.errors import StrategyError
from piper.graph import ir_of
from support.torch_schedules import SCHEDULES, dump

LETTERS = {"F": "F", "B": "B", "BI": "I", "BW": "W"}
ONE_F_ONE_B = "0F0,0F1,,0B0,,0B1\n,1F0,1B0,1F1,1B1\n"
V = "0F0,0F1,3F0,3I0,3W0,(3F1;0B0)OVERLAP_F_B,3B1,0B1\n,1F0,2F0,1F1,2F1,2B0,1B0,2B1,1B1\n"


def passes(plan, device):
    """A device's passes in the order in which it runs them, as torch writes them."""
    events = piper.simulate(plan, piper.costs.Fixed(1, 1, 1)).events_on(device)
    tags = (event.tags for event in events if event.tags["KIND"] == "compute")
    written = (f"{each['PP']}{LETTERS[each['PASS']]}{each['MB']}" for each in tags)
    return [action for action, _ in groupby(written)]


def in_file(path):
    with open(path, newline="") as file:
        return [re.findall(r"\d+[FBIW]\d+", ",".join(row)) for row in csv.reader(file)]


@pytest.fixture
def load(tmp_path):
    def load(text, encoding="utf-8", name="schedule.csv"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return load_strategy(tmp_path / name)

    return load


@pytest.mark.filterwarnings("error:.*csv")
@pytest.mark.parametrize("name", SCHEDULES)
@pytest.mark.parametrize(
    ("ranks", "microbatches"), [(2, 4), pytest.param(4, 12, marks=pytest.mark.slow)]
)
def test_each_device_runs_its_row_of_what_torch_dumps(tmp_path, name, ranks, microbatches):
    path = dump(name, ranks, microbatches, tmp_path / "compute.csv", "compute_only")
    graph = piper.synthetic(ranks * SCHEDULES[name][1])
    plan = piper.compile(graph, load_strategy(path))
    assert [passes(plan, rank) for rank in range(ranks)] == in_file(path)

    path = dump(name, ranks, microbatches, tmp_path / "comms.csv", "compute_comms")
    with pytest.warns(match=r"comms.csv.*UNSHARD \(row 1, column 1\).*SEND_F \(row 1,") as said:
        lowered = load_strategy(path)
    assert len(said) == 1 and str(piper.compile(graph, lowered)) == str(plan)


def test_a_file_is_the_schedule_of_a_recipe_or_the_end_of_a_chain(load, tmp_path):
    graph, v = piper.synthetic(8), load(V)
    strategy = recipe(pp=2, dp=2, zero=3, microbatches=2, over="LAYER", schedule=v)
    plan = piper.compile(graph, strategy)
    assert plan.graph.devices(where(PP=3)) == (0, 1) and f"load_strategy('{tmp_path}" in repr(
        strategy
    )
    assert passes(plan, 2) == passes(plan, 3) == in_file(tmp_path / "schedule.csv")[1]
    [pair] = ir_of(plan.graph).dag.constraints.interleaved
    assert [(nodes[0].tags["PP"], nodes[0].name) for nodes in pair] == [(3, "F 1"), (0, "B 0")]

    staged = stages([1, 7])(graph)
    placed = chain(place(where(PP=0), 5), place(where(PP=1), 3), split(2), load(ONE_F_ONE_B))
    plan = piper.compile(staged, placed)
    assert passes(plan, 3) == ["1F0", "1B0", "1F1", "1B1"]
    saved = piper.save_strategy(placed, tmp_path / "saved.json", staged)
    assert str(piper.compile(staged, load_strategy(saved))) == str(plan)
    with pytest.raises(StrategyError, match="saved as JSON"):
        piper.save_strategy(placed, tmp_path / "saved.csv", staged)


def test_microbatches_in_any_order_and_ranks_with_unequal_stages(load):
    rows = ["1F1,1F0,1I0,1I1,1W1,1W0", "0F1,0F0,2F0,2F1,2B0,2B1,0B1,0B0"]
    plan = piper.compile(piper.synthetic(3), load("\n".join(rows)))
    assert [",".join(passes(plan, rank)) for rank in (0, 1)] == rows


def test_the_letters_of_older_torch(load):
    plan = piper.compile(piper.synthetic(2), load("0F0,0BW0\n1F0,1B0,1W0"))
    assert (passes(plan, 0), passes(plan, 1)) == (["0F0", "0B0"], ["1F0", "1I0", "1W0"])


def test_as_people_and_spreadsheets_save_it(load):
    graph = piper.synthetic(4)
    wanted = str(piper.compile(graph, load(V)))
    quoted = V.replace("(", '"(').replace("_F_B", '_F_B"')
    for saved in [
        load(V.replace("\n", "\r\n"), "utf-8-sig"),
        load(V.replace("\n", "\r\r\n") + ",,,\n"),
        load(V.replace(",", " , ").replace(";", "; ").lower(), name="SCHEDULE.CSV"),
    ]:
        assert str(piper.compile(graph, saved)) == wanted
    for text in (quoted.replace(",", ";"), V.replace(",", "\t"), "sep=;\n" + V.replace(",", ";")):
        with pytest.raises(StrategyError, match="Save the file with commas"):
            load(text)
    with pytest.raises(StrategyError, match="Save it as CSV in UTF-8"):
        load(V, "utf-16")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (" \n,,", ": The file is empty"),
        ("rank,step\n0F0,0B0", ", row 1, column 1: 'rank' is no action"),
        ("\n0F0,,0B0x", ", row 2, column 3: '0B0x' is no action"),
        ("0F0 0B0", ", row 1, column 1: '0F0 0B0' is no action"),
        ("0F,0B0", ", row 1, column 1: '0F' is no action"),
        ("(0F0;0SEND_F0)OVERLAP_F_B", ", row 1, column 1: .* is no action"),
        ("0F0,0B0\n1UNSHARD", ", row 2, column 1: This row has no F"),
        ("0F0,1F0\n1B0,0B0", ", row 2, column 1: 1B0 is on rank 1, but stage 1 is on rank 0"),
        ("0F0,0B0\n2F0,2B0", ": No row has stage 1"),
        ("0F0,0F0,0B0", ", row 1, column 2: 0F0 repeats .*column 1"),
        ("0F0,0I0,0B0,0W0", ", row 1, column 3: 0B0 repeats the work of 0I0"),
        ("0F0", ", row 1, column 1: There is 0F0, but no 0B0"),
        ("0F0,0I0", ", row 1, column 2: There is 0I0, but no 0W0"),
        ("0F999999999,0B999999999", ", row 1, column 1: There is 0F999999999, but no 0F0"),
        ("0F0,0W0,0I0", r": This .* hang.\n0W0 \(.*column 2\) waits for 0I0 \(.*column 3\)"),
        ("0F0,0B0,0F1,0B1\n1F0,1F1,1B0,1B1", r": This .* hang.\n0B0 .* 1B0 .*\n1F1 .* for 0F1"),
    ],
)
def test_a_faulty_file_is_refused_at_its_cell(load, text, message):
    with pytest.raises(StrategyError, match=f"^[^:]*schedule.csv{message}"):
        load(text)


def test_a_graph_that_does_not_fit_the_file_is_refused(load):
    loaded = load(ONE_F_ONE_B)
    for make, message in [
        (lambda: chain(stages(4), loaded), "has 2 stages, but the graph has 4"),
        (lambda: chain(split(3), loaded), "has 2 microbatches, but the graph has 3"),
        (lambda: chain(place(where(), [0, 1]), loaded), r"ranks \[0, 1\].*on \[0, 1\], \[0, 1\]"),
        (lambda: recipe(pp=4, over="LAYER", schedule=loaded), "has 2 rows.*Give pp=2"),
    ]:
        with pytest.raises(StrategyError, match=f"(?s)schedule.csv.*{message}"):
            piper.compile(piper.synthetic(4), make())
    with pytest.raises(StrategyError, match=r"must end in \.csv"):
        load(ONE_F_ONE_B, name="schedule.txt")
