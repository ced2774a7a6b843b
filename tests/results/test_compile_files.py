import json
from dataclasses import replace
from xml.etree import ElementTree

from csrun.results.compile_files import layer_table, write_compile_files
from csrun.wafer.placement import place
from tests.plan.example_regions import fc_mnist, plan_of

SVG = "{http://www.w3.org/2000/svg}"


def write(folder, plan, notes=()):
    placement = place(plan.regions, "CS-2")
    write_compile_files(folder, plan, placement, notes)
    return placement


def test_the_picture_shows_what_the_json_says(tmp_path):
    write(tmp_path, plan_of(fc_mnist(), [1, 6]))
    content = json.loads((tmp_path / "placement.json").read_text())
    assert (content["version"], content["fabric"]["width"], content["fabric"]["height"]) == (1, 757, 996)
    assert [region["stage"] for region in content["regions"]] == [0] + [1] * 5 + [2] * 5
    picture = ElementTree.parse(tmp_path / "placement.svg")
    boxes = picture.findall(f".//{SVG}rect[{SVG}title]")
    colours = set()
    for box, region in zip(boxes, content["regions"], strict=True):
        assert all(int(box.get(key)) == region[key] for key in ("x", "y", "width", "height"))
        colours.add((region["stage"], box.get("fill")))
    assert len(colours) == len({colour for _, colour in colours}) == 3
    assert "simulated" in picture.find(f"{SVG}text").text


def test_names_stay_text(tmp_path):
    names = ['<script>&"', "nul\0\ud800", "", "x" * 500, "..."]
    regions = [replace(region, name=name) for region, name in zip(fc_mnist(), names, strict=False)]
    write(tmp_path, plan_of(regions, [1]))
    picture = ElementTree.parse(tmp_path / "placement.svg")
    assert picture.find(f".//{SVG}script") is None
    assert picture.find(f".//{SVG}title").text.startswith(names[0])
    assert [r["name"] for r in json.loads((tmp_path / "placement.json").read_text())["regions"]] == names


def test_the_report_keeps_host_and_wafer_apart(tmp_path):
    placement = write(tmp_path, plan_of(fc_mnist(), [1]), ["linear: oneDNN was fastest"])
    host, wafer = (tmp_path / "compile_report.txt").read_text().split("Simulated CS-2")
    simulated = f"{placement.simulated_samples_per_sec:,.0f}"
    assert ("54,321" in host, "54,321" in wafer) == (True, False)
    assert (simulated in host, simulated in wafer) == (False, True)
    assert "split into 4 micro-batches" in host
    assert wafer.endswith("linear: oneDNN was fastest\n")


def test_the_report_says_why_a_batch_is_whole(tmp_path):
    write(tmp_path, plan_of(fc_mnist(), [], 1, "batch_norm mixes rows at model.py:12"))
    report = (tmp_path / "compile_report.txt").read_text()
    assert "run whole" in report
    assert "batch_norm mixes rows at model.py:12" in report
    assert "Kernel notes" not in report


def test_layer_table():
    assert layer_table(fc_mnist([50])).splitlines() == [
        "Layer              Parameters  FLOP/sample  Kernels",
        "model.fc_layers.0      39,250      235,200  linear",
        "model.last_layer          510        3,000  linear",
        "Total                  39,760      238,200",
    ]
