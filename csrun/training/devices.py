"""Which device a run uses, in which precision, and the executor for it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Self

import torch

from csrun.errors import UserError
from csrun.launch.job_context import JobContext
from csrun.training.config import CheckedParams, Config
from csrun.training.executor import Executor, Workload
from csrun.training.plain import PlainExecutor

if TYPE_CHECKING:
    from csrun.training.pipeline import PipelineSettings


@dataclass(frozen=True)
class Target:
    device: str  # CPU, GPU or CSX
    config: Config
    job: JobContext

    @classmethod
    def choose(cls, checked: CheckedParams) -> Self:
        run, job = checked.config.runconfig, JobContext.from_environment()
        device = run.target_device or job.device
        names_a_system = any(checked.params["runconfig"].get(key) for key in ("cs_ip", "appliance"))
        if run.validate_only or run.compile_only or run.check_parity or (names_a_system and not device):
            device = "CSX"
        device = device or ("GPU" if torch.cuda.is_available() else "CPU")

        if device == "GPU" and not torch.cuda.is_available():
            raise UserError("GPU was asked for, but PyTorch finds no CUDA device here. Use CPU or CSX.")
        if device == "CSX" and not run.validate_only:
            if run.execution_strategy != "pipeline":
                raise UserError("Weight streaming is not implemented. Use --execution_strategy pipeline.")
            if run.num_csx > 1:
                raise UserError(f"num_csx is {run.num_csx}, but a job has one system. Use --num_csx 1.")
        return cls(device, checked.config, job)

    @property
    def torch_device(self) -> str:
        return "cuda" if self.device == "GPU" else "cpu"

    @property
    def has_bfloat16(self) -> bool:
        """In hardware, that is: emulated, it is slower than float32."""
        if self.device == "GPU":
            return torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()

    @property
    def autocast(self) -> torch.dtype | None:
        wanted = self.config.model.mixed_precision and not self.config.runconfig.check_parity
        return torch.bfloat16 if wanted and self.has_bfloat16 else None

    def executor(self, workload: Workload, resumed_plan: dict[str, Any] | None = None) -> Executor:
        if self.device != "CSX":
            return PlainExecutor(workload, self.torch_device)
        from csrun.training.pipeline import PipelineExecutor  # the compiler takes seconds to import

        mode = "train" if workload.update else "eval"
        return PipelineExecutor(workload, self.pipeline_settings(mode, resumed_plan))

    def pipeline_settings(self, mode: str, resumed_plan: dict[str, Any] | None = None) -> "PipelineSettings":
        from csrun.training.pipeline import PipelineSettings

        run = self.config.runconfig
        return PipelineSettings(
            compile_dir=run.compile_dir or run.model_dir,
            num_stages=run.num_stages,
            micro_batch_size=self._micro_batch_size(mode),
            codegen=run.codegen,
            fabric=self.job.fabric,
            target_cores=self.job.target_cores,
            input_workers=run.num_workers_per_csx or self.job.input_workers,
            resumed_plan=resumed_plan,
        )

    def _micro_batch_size(self, mode: str) -> int | Literal["auto"]:
        section = self.config.train_input if mode == "train" else self.config.eval_input
        size = section.micro_batch_size
        if size == "disable":
            size = getattr(section, "batch_size", None)
        return size if isinstance(size, int) else "auto"
