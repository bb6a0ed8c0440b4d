import pytest

from seawall._util.hosts import KnownHosts


@pytest.mark.parametrize("listed", ["ops.test", "ops.test.", "*.test.", "https://Ops.test.:8082"])
def test_a_final_dot_makes_no_other_name(listed):
    hosts = KnownHosts([listed])
    assert all(map(hosts.knows, ("ops.test", "ops.test.", "ops.test.:8082")))
    assert not hosts.knows("ops.test.other.")
