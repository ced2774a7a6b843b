from concurrent.futures import ThreadPoolExecutor

from csrun.results.model_dir import ModelDir, replace_text


def test_checkpoints_sort_by_step_then_time_and_other_files_are_passed_over(tmp_path):
    names = ["9", "10", "10_20240101_090000", "10_20240102_080000", "100"]
    for name in [*names, "best", "10_to_hf"]:
        (tmp_path / f"checkpoint_{name}.mdl").touch()
    assert ModelDir(tmp_path).checkpoints() == [tmp_path / f"checkpoint_{name}.mdl" for name in names]


def test_a_new_name_is_free_and_sorts_last(tmp_path):
    model_dir, made = ModelDir(tmp_path), []
    for _ in range(4):
        made.append(model_dir.new_checkpoint(5))
        made[-1].touch(exist_ok=False)
    assert model_dir.checkpoints() == made


def test_jobs_that_write_one_file_at_once_leave_one_whole_text(tmp_path):
    def write(text):
        replace_text(tmp_path / "report.html", text)
        ModelDir(tmp_path).clear_leftovers()

    texts = [letter * 10**5 for letter in "abcd"]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, texts * 25))
    assert [path.read_text() in texts for path in tmp_path.iterdir()] == [True]
