from csrun.launch.cli.wrappers import launch


def test_three_kinds_of_node_make_three_parts_and_only_the_first_has_the_system(tmp_path, capsys):
    (tmp_path / "site.yaml").write_text("scheduler: {kind: slurm, gres: 'cs:1', account: lab}")
    shape = ["--total-nodes=6", "--tasks-per-node=4", "--cpus-per-task=2", "--single-task-nodes=2"]
    launch("csrun_wse", [f"--admin-defaults={tmp_path}/site.yaml", *shape, "--cyclic", "--dry-run", "true"])
    parts = capsys.readouterr().out.partition("\n  srun ")[2].split(" : ")
    for part, (nodes, tasks) in zip(parts, [(1, 4), (3, 4), (2, 1)], strict=True):
        wanted = {f"--nodes={nodes}", f"--ntasks-per-node={tasks}", "--cpus-per-task=2", "--account=lab"}
        assert wanted | {"--distribution=cyclic"} <= set(part.split())
    assert ["--gres=cs:1" in part for part in parts] == [True, False, False]
