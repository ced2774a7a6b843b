import torch

from csrun.model_api.host_calls import divert_host_calls
from csrun.model_api.run_context import half_dtype_instance, running
from modelzoo.common.pytorch import amp, cb_model


def test_models_see_the_run_only_while_it_lasts():
    with running(use_cs=True, half_dtype=torch.float16):
        assert cb_model.use_cs()
        assert half_dtype_instance.half_dtype == amp.get_half_dtype() == torch.float16
    assert not cb_model.use_cs()
    assert half_dtype_instance.half_dtype == torch.bfloat16


def test_autocast_can_only_opt_out():
    def matmul_dtype(enabled):
        with amp.autocast(enabled):
            return (torch.eye(2) @ torch.eye(2)).dtype

    assert matmul_dtype(True) == torch.float32
    with torch.autocast("cpu", torch.bfloat16):
        assert (matmul_dtype(False), matmul_dtype(True)) == (torch.float32, torch.bfloat16)


def test_a_step_closure_waits_for_values():
    seen, calls = [], []
    note = cb_model.step_closure(seen.append)
    note(1)
    with divert_host_calls(calls.append):
        note(2)
    assert (seen, calls[0].args) == ([1], (2,))
