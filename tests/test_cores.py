"""The default thread count, on real computers' topologies."""

import pytest

from ternary.system import cores


def pairs(first, stop, **speeds):
    return [(f"{cpu - cpu % 2}-{cpu - cpu % 2 + 1}", speeds) for cpu in range(first, stop)]


def singles(first, stop, **speeds):
    return [(str(cpu), speeds) for cpu in range(first, stop)]


# Each CPU's siblings, capacity and highest clock, grouped by kind of core. The first two follow hwloc's recordings of
# sysfs, and the next three util-linux's. The 185H has the cores of its listing, with the clocks that Intel publishes.
LINUX = {
    "Core i7-1370P": (pairs(0, 8, khz=5_000_000) + pairs(8, 12, khz=5_200_000) + singles(12, 20, khz=3_900_000), 14),
    "NVIDIA GB10": (singles(0, 10, capacity=718, khz=2_808_000) + singles(10, 20, capacity=1017, khz=3_900_000), 20),
    "Cortex-A510, A710, A715 and X3": (
        singles(0, 3, capacity=280, khz=2_016_000)
        + singles(3, 7, capacity=855, khz=2_803_200)
        + singles(7, 8, capacity=1024, khz=3_187_200),
        5,
    ),
    "Core i7-1165G7": ([(f"{cpu % 4},{cpu % 4 + 4}", {"khz": 4_700_000}) for cpu in range(8)], 4),
    "EPYC 7451": ([(f"{cpu % 48},{cpu % 48 + 48}", {"khz": 2_300_000}) for cpu in range(96)], 48),
    "Core Ultra 9 185H": (
        pairs(0, 12, capacity=1024, khz=5_100_000)
        + singles(12, 20, capacity=1024, khz=3_800_000)
        + singles(20, 22, capacity=1024, khz=2_500_000),
        14,
    ),
    "a virtual machine": (singles(0, 2), 2),
}


def write_sysfs(root, cpus):
    names = {"siblings": "topology/thread_siblings_list", "capacity": "cpu_capacity", "khz": "cpufreq/cpuinfo_max_freq"}
    for number, (siblings, speeds) in enumerate(cpus):
        for key, value in {"siblings": siblings, **speeds}.items():
            path = root / f"cpu{number}" / names[key]
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{value}\n")


@pytest.mark.parametrize("name", LINUX)
def test_linux_leaves_out_only_far_slower_cores(tmp_path, name):
    cpus, expected = LINUX[name]
    write_sysfs(tmp_path, cpus)
    assert cores.linux_cores(tmp_path, range(len(cpus))) == expected


def test_a_process_that_may_use_only_little_cores_uses_them(tmp_path):
    write_sysfs(tmp_path, LINUX["Cortex-A510, A710, A715 and X3"][0])
    assert cores.linux_cores(tmp_path, [0, 1, 2]) == 3


@pytest.mark.parametrize(
    ("levels", "expected"),
    [
        pytest.param([("Performance", 4), ("Efficiency", 4)], 4, id="M1"),
        pytest.param([("Performance", 4), ("Efficiency", 6)], 4, id="M4"),
        pytest.param([("Performance", 10), ("Efficiency", 4)], 10, id="M4 Pro"),
        pytest.param([("Super", 6), ("Performance", 12)], 18, id="M5 Pro"),
        pytest.param([("Standard", 3)], 3, id="a virtual machine"),
    ],
)
def test_macos_leaves_out_efficiency_cores(levels, expected):
    values = {"hw.nperflevels": len(levels).to_bytes(4, "little")}
    for index, (name, count) in enumerate(levels):
        values[f"hw.perflevel{index}.name"] = name.encode() + b"\0"
        values[f"hw.perflevel{index}.physicalcpu"] = count.to_bytes(4, "little")
    assert cores.apple_cores(values.__getitem__) == expected
