from gapmix.utils.memory import read_cgroup_memory_limits


def test_read_cgroup_memory_limits_includes_parent_cgroup(tmp_path):
    for name, text in {
        "proc/self/cgroup": "0::/job/step",
        "sys/fs/cgroup/job/memory.max": "4096",
        "sys/fs/cgroup/job/step/memory.max": "max",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert read_cgroup_memory_limits(tmp_path) == [4096]
