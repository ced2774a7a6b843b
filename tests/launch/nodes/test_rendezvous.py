import pytest

from csrun.errors import UserError
from csrun.launch.nodes.rendezvous import address_in, address_towards


@pytest.mark.parametrize("network", ["lo", "127.0.0.0/8"])
def test_an_interface_or_a_range_names_an_address(network):
    assert address_in(network) == "127.0.0.1"


def test_a_network_that_the_node_is_not_on():
    with pytest.raises(UserError, match=r"scheduler.network is ib9, but .* lo \(127.0.0.1\)"):
        address_in("ib9")


def test_the_address_is_the_routes_and_not_the_names():
    assert address_towards(["127.0.1.1"]) == "127.0.0.1"
    with pytest.raises(UserError, match=r"Set scheduler\.network"):
        address_towards([])
