import pytest

from csrun.launch.schedulers.slurm_commands import JOB_FIELDS, node_of, rows_in, status_of
from csrun.launch.wrappers import launch


def test_three_kinds_of_node_make_three_parts_and_only_the_first_has_the_system(tmp_path, capsys):
    (tmp_path / "site.yaml").write_text("scheduler: {kind: slurm, gres: 'cs:1', account: lab}")
    shape = ["--total-nodes=6", "--tasks-per-node=4", "--cpus-per-task=2", "--single-task-nodes=2"]
    launch("csrun_wse", [f"--admin-defaults={tmp_path}/site.yaml", *shape, "--cyclic", "--dry-run", "true"])
    parts = capsys.readouterr().out.partition("\n  srun ")[2].split(" : ")
    for part, (nodes, tasks) in zip(parts, [(1, 4), (3, 4), (2, 1)], strict=True):
        wanted = {f"--nodes={nodes}", f"--ntasks-per-node={tasks}", "--cpus-per-task=2", "--account=lab"}
        assert wanted | {"--distribution=cyclic"} <= set(part.split())
    assert ["--gres=cs:1" in part for part in parts] == [True, False, False]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("7|PENDING|500|N/A|0|x||Resources|", (None, None, None)),
        ("7|COMPLETING|100|200|0|x|n1|None|", (100, None, None)),
        ("7|FAILED|100|200|768|x|n1|NonZeroExitCode|", (100, 200, 3)),
        ("7|FAILED|100|200|9|x|n1|None|", (100, 200, 137)),
        ("7|NODE_FAIL|100|200|0|x|n1|None|", (100, 200, None)),
        ("7|CANCELLED|200|200|0|x||None|", (None, 200, 143)),
    ],
)
def test_slurms_states(line, expected):
    status = status_of(*rows_in(line, JOB_FIELDS))
    assert (status.started, status.ended, status.exit_code) == expected


@pytest.mark.parametrize(("gres", "counts"), [("cs", (3, 1)), ("cs:two:1", (2, 1)), ("cs2:1", (0, 0))])
def test_counting_systems(gres, counts):
    row = {"NodeList": "n", "StateLong": "mixed", "CPUs": "8"}
    node = node_of(row | {"Gres": "gpu:4(S:0,1),cs:one:1,cs:two:2", "GresUsed": "cs:two:1(IDX:0)"}, gres)
    assert (node.systems, node.systems_in_use) == counts
