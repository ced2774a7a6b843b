import json

from csrun.results.model_dir import ModelDir
from csrun.results.performance import Performance


def test_the_latest_run_is_linked_and_each_mode_keeps_its_own(tmp_path):
    for mode, waited in [("train", 0.1), ("eval", 1.5)]:
        Performance(mode, "CSX", 5, 100, 2.0, 3.0, 0.5, waited, 60.0, {"num_stages": 2}).write(
            ModelDir(tmp_path)
        )
    latest, train = (
        json.loads((tmp_path / name / "performance.json").read_text()) for name in (".", "train")
    )
    assert (tmp_path / "performance.json").resolve() == ModelDir(tmp_path).performance.resolve()
    assert (latest["mode"], latest["suspected_input_bottleneck"]) == ("eval", True)
    assert (train["samples_per_sec"], train["suspected_input_bottleneck"], train["num_stages"]) == (
        50,
        False,
        2,
    )
