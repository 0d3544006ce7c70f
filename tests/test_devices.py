import pytest

import deviced
from deviced import DeviceName
from deviced.v1.device_pb2 import Device, Finding
from deviced_server.core.device_manager import DeviceManager

TASK = "/job:localhost/replica:0/task:0"


@pytest.mark.parametrize(
    "name",
    [
        *["cpu:1", "CPU:1", "Cpu:01", " cpu:1\n", "/cpu:1", "/device:CPU:1", "/device:cpu:1"],
        *[f"{TASK}/device:CPU:1", f"{TASK}/cpu:1", "/cpu:1/task:0/job:localhost", "/job:*/CPU:1"],
        *[DeviceName(type="CPU", id=1), DeviceName(id=1)],
    ],
)
async def test_every_spelling_finds_the_device(aio_client, name):
    assert (await aio_client.lookup_device(name)).name == f"{TASK}/device:CPU:1"


@pytest.mark.parametrize("name", ["cpu:2", "gpu:0", "cuda:0", "/job:other/cpu:0", "TPU:0"])
async def test_an_absent_device_is_not_found_and_the_others_are_listed(aio_client, name):
    with pytest.raises(deviced.NotFound, match=f"unknown device.*CPU:0, {TASK}/device:CPU:1"):
        await aio_client.lookup_device(name)


@pytest.mark.parametrize("name", ["", "cpu", "/tpu:0", "cpu:-1", "cpu 0", "x" * 5000, None, 0])
async def test_a_malformed_name_is_invalid(aio_client, name):
    with pytest.raises(deviced.InvalidArgument):
        await aio_client.lookup_device(name)


async def test_an_ambiguous_name_says_what_it_matches(aio_client):
    with pytest.raises(deviced.InvalidArgument, match=r"ambiguous.*CPU:0.*CPU:1"):
        await aio_client.lookup_device("cpu:*")


@pytest.mark.parametrize(
    ("pattern", "ids"),
    [("", "01"), ("cpu:*", "01"), ("*:1", "1"), ("/job:localhost", "01"), ("gpu:*", "")],
)
async def test_patterns_list_devices_in_order(aio_client, pattern, ids):
    found = await aio_client.list_devices(pattern)
    assert [each.local_name for each in found] == [f"CPU:{each}" for each in ids]


async def test_counts_ignore_case(aio_client):
    kinds = ["CPU", " cpu ", "GPU", "cuda", "", "no such type"]
    assert [await aio_client.num_device_type(each) for each in kinds] == [2, 2, 0, 0, 0, 0]


async def test_attributes_and_debug_strings(aio_client):
    first, second = devices = await aio_client.list_devices()
    assert first.device_type == "CPU"
    assert 0 != first.incarnation != second.incarnation
    assert await aio_client.debug_string() == f"{first.name}\n{second.name}\n"
    assert await aio_client.device_mapping_string() == "".join(
        f"{each.name} -> {each.physical_device_desc}\n" for each in devices
    )


def test_the_job_names_devices_and_the_default_container():
    with (
        deviced.local_server(job="ps_1", replica=2, task=3) as address,
        deviced.connect(address) as client,
    ):
        assert client.debug_string() == "/job:ps_1/replica:2/task:3/device:CPU:0\n"
        client.get_or_create_executor("cpu:0").container().put("x", [1])
        assert [each.name for each in client.list_containers()] == ["ps_1"]


def test_the_manager_takes_no_devices_and_refuses_duplicates():
    task = DeviceName.parse(TASK)
    assert DeviceManager(task, []).debug_string() == ""
    assert DeviceManager(task, [Finding(devices=[Device(name="CPU:0")])]).mapping_string() == ""
    with pytest.raises(deviced.InvalidArgument, match="taken"):
        DeviceManager(task, [Finding(devices=[Device(name="CPU:0")] * 2)])
