import pytest
import torch

from csrun.errors import UserError
from csrun.model_api.host_calls import divert_host_calls
from csrun.model_api.summaries import summaries_to
from modelzoo.common.pytorch.summaries import scalar_summary


def test_a_summary_reaches_the_sink_in_place_when_its_value_is_known():
    calls, seen = [], {}
    with divert_host_calls(calls.append):
        scalar_summary("traced", torch.ones(1, requires_grad=True))
    with summaries_to(seen.__setitem__):
        scalar_summary("direct", 2)
        calls[0].function(*calls[0].args)
    scalar_summary("unheard", 3)
    assert seen == {"traced": 1.0, "direct": 2.0}


def test_only_scalars():
    with pytest.raises(UserError, match=r"'wide'.*\[3\]"):
        scalar_summary("wide", torch.ones(3))
