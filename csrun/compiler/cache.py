"""The compile cache: the keys that identify a compile, and its folders in compile_dir.

    cs_<digest of the inputs>/    plan.json, inputs.json and the reports
        programs/<program key>/   the stage programs for one batch shape

A folder is built under a temporary name and then renamed, and its checksums are verified before it is used.
Jobs use one cache without waiting for each other, so a file that a job may be using is never deleted.
"""

import hashlib
import json
import logging
import secrets
import shutil
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch

import csrun
from csrun.compiler.ir.listing import listing
from csrun.compiler.request import CompileRequest
from csrun.compiler.tracing.trace import Trace
from csrun.data.batch_layout import Layout, describe
from csrun.errors import UserError
from csrun.model_api.host_calls import HostCalls
from csrun.plan.plan import Plan
from csrun.plan.wiring import program_folder
from csrun.runtime.ops.basic import storage
from csrun.system import host, leftovers, locks

log = logging.getLogger(__name__)

INPUTS_FILE = "inputs.json"
MAX_PROGRAMS = 512  # batch shapes that the cache keeps for one compile
_CHECKSUMS_FILE = "checksums.json"
_UNCHECKED_SUFFIXES = (".svg", ".txt", ".log")  # reports, which users may edit or delete

Fingerprint = tuple[int, int, HostCalls]


def digest(*texts: str | bytes) -> int:
    """Return a hash of 63 bits, which fits a signed integer in a stream's header."""
    hasher = hashlib.blake2b(digest_size=8)
    for text in texts:
        hasher.update(text.encode() if isinstance(text, str) else text)
    return int.from_bytes(hasher.digest()) >> 1


@cache
def compiler_version() -> str:
    """Return csrun's version and a digest of the compiler's source, so that edits invalidate the cache."""
    root = Path(csrun.__file__).parent
    patterns = ("compiler/**/*.py", "compiler/**/*.hpp", "plan/*.py", "runtime/ops/*.py", "wafer/*.py")
    files = sorted(path for pattern in patterns for path in root.glob(pattern))
    return f"{csrun.__version__}+{digest(*(path.read_bytes() for path in files)):x}"


def graph_key(traced: Trace) -> int:
    """Return a digest of the traced graph and the values of its constants."""
    contents = (storage(tensor).view(torch.uint8).numpy().tobytes() for tensor in traced.constants.values())
    return digest(listing(traced.graph), *contents)


def fingerprint(traced: Trace) -> Fingerprint:
    """Return a value that is equal for traces with the same programs and host calls, within one process."""
    numbers = {op: number for number, op in enumerate(traced.graph.ops)}
    links = tuple((op.origin, op.phase, op.forward and numbers.get(op.forward)) for op in numbers)
    return graph_key(traced), hash(links), traced.host_calls


def program_key(graph: int, plan: Plan) -> int:
    """Return the key of the programs for a graph key and a plan.

    The plan is included because a job that repairs a damaged cache folder may choose a different plan.
    `generated_code` is left out, so that a node without a C++ compiler computes the same key as the others.
    """
    on_every_node = replace(Plan.from_record(plan.to_record()), generated_code=False)
    return digest(str(graph), json.dumps(on_every_node.to_record(), sort_keys=True))


def plan_inputs(graph: int, layout: Layout, request: CompileRequest, *, codegen: bool) -> dict[str, str]:
    """Return everything that must stay the same for a resumed job to keep its checkpoint's plan.

    Checkpoints store a digest of this dict. Changing a key, a value or their order discards their plans.
    """
    settings = request.settings
    inputs = {
        "mode": request.mode,
        "graph": str(graph),
        "batch": describe(layout),
        "precision": str(request.autocast or torch.float32),
        "optimizer": type(request.optimizer).__name__ if request.optimizer else "none",
        "num_stages": str(settings.num_stages),
        "micro_batch_size": str(settings.micro_batch_size),
        "generated code": str(codegen),
        "fabric": settings.fabric,
        "instruction set": host.instruction_set(),
        "torch": torch.__version__,
    }
    if settings.strategy == "weight_streaming":
        inputs["execution_strategy"] = "weight_streaming"
    if settings.num_systems > 1:
        inputs["systems"] = f"{settings.num_systems} on {settings.num_nodes} node(s)"
    if settings.multireplica:
        inputs["multireplica"] = "True"
    if not settings.skip_dead_tokens:
        inputs["skip_dead_tokens"] = "False"
    return inputs


def cache_folder(compile_dir: Path, inputs: Mapping[str, str]) -> Path:
    return compile_dir / f"cs_{digest(json.dumps(inputs, sort_keys=True))}"


def is_intact(folder: Path) -> bool:
    """Return whether the folder exists and matches its checksums. Damage is logged."""
    if not folder.exists():
        return False
    if not (intact := _matches_checksums(folder)):
        log.warning("%s is damaged, so it is compiled again.", folder)
    return intact


@contextmanager
def building(folder: Path) -> Iterator[Path]:
    """Yield a temporary folder, and publish it as `folder` on success unless another job was first."""
    draft = folder.with_name(_draft_name())
    try:
        with writing_to(folder.parent):
            draft.mkdir(parents=True)
            with locks.exclusively(draft):
                yield draft
                (draft / _CHECKSUMS_FILE).write_text(json.dumps(_checksums(draft), indent=1))
                _publish(draft, folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


class ProgramFolders:
    """Locates the programs of one compile by their key.

    The cache keeps MAX_PROGRAMS batch shapes. The rest go to a private folder that ends with the job.
    """

    def __init__(self, compiled: Path) -> None:
        self._compiled = compiled
        # Named like a draft, so that `clear_leftovers` deletes it if this job is killed.
        self._private = program_folder(compiled, 0).with_name(_draft_name())
        self._lock = ExitStack()

    def find(self, key: int) -> Path:
        private = self._private / str(key)
        return private if private.exists() else program_folder(self._compiled, key)

    def place(self, key: int) -> Path:
        """Return the folder in which to build programs that are missing or damaged."""
        if (folder := self.find(key)).exists() or len(list(folder.parent.glob("[0-9]*"))) < MAX_PROGRAMS:
            return folder
        if not self._private.exists():
            with writing_to(folder.parent):
                self._private.mkdir()
                self._lock.enter_context(locks.exclusively(self._private))
        return self._private / str(key)

    def discard(self, key: int) -> None:
        """Delete these programs if they are in the private folder. Programs in the cache stay."""
        shutil.rmtree(self._private / str(key), ignore_errors=True)

    def close(self) -> None:
        shutil.rmtree(self._private, ignore_errors=True)
        self._lock.close()


def clear_leftovers(compile_dir: Path) -> None:
    """Delete the drafts of killed jobs.

    Only this machine's locks are trusted, because a shared file system may not show those of other machines.
    """
    for place in (".", "cs_*/programs"):
        with suppress(OSError):
            leftovers.clear(compile_dir.glob(f"{place}/.building-{_machine_id()}-*"))
            leftovers.clear(compile_dir.glob(f"{place}/.building-*"), trust_locks=False)


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """Turn a failure to write in `folder` into a UserError."""
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Cannot write the compile's files in {folder}: {error.strerror or error}. "
            "Give --compile_dir a folder that you may write to and that has room."
        ) from None


def explain_miss(compile_dir: Path, inputs: Mapping[str, str]) -> str:
    """Return the reason for a cache miss: how the inputs differ from the most similar earlier compile."""
    if cache_folder(compile_dir, inputs).exists():
        return "the cached compile is damaged"
    candidates = []
    for path in compile_dir.glob(f"cs_*/{INPUTS_FILE}"):
        with suppress(OSError, ValueError, TypeError, RecursionError):
            earlier = dict(json.loads(path.read_bytes()))
            changed = [name for name in inputs if earlier.get(name) != inputs[name]]
            if changed and "mode" not in changed:
                candidates.append((len(changed), -path.stat().st_mtime, path.parent.name, changed, earlier))
    if not candidates:
        return f"there is no earlier {inputs['mode']} compile in {compile_dir}"
    *_, name, changed, earlier = min(candidates)
    if "graph" in changed and {"batch", "precision"} & set(changed):
        changed.remove("graph")
    changes = (
        "the model's graph" if key == "graph" else f"{key} ({earlier.get(key)} -> {inputs[key]})"
        for key in changed
    )
    return f"changed since {name}: {', '.join(changes)}"


def _publish(draft: Path, folder: Path) -> None:
    """Rename `draft` to `folder`, unless an intact one exists.

    A damaged folder is repaired file by file, checksums last, so that its programs for other shapes stay.
    """
    if not folder.is_dir():
        with suppress(OSError):
            folder.unlink()
    try:
        draft.rename(folder)
        return
    except OSError:
        if not folder.is_dir():
            raise
    if _matches_checksums(folder):
        return
    for name in {path.name for path in _checked_files(folder)} - {path.name for path in draft.iterdir()}:
        with suppress(OSError):
            (folder / name).unlink()
    for path in sorted(draft.iterdir(), key=lambda path: path.name == _CHECKSUMS_FILE):
        target = folder / path.name
        if path.is_dir():
            _publish(path, target)
        else:
            if target.is_dir():
                shutil.rmtree(target, ignore_errors=True)
            path.replace(target)


def _draft_name() -> str:
    return f".building-{_machine_id()}-{secrets.token_hex(8)}"


@cache
def _machine_id() -> str:
    """Return an id for this machine. Unlike the host name, it is the same in all of its containers."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text()[:8]
    return secrets.token_hex(4)


def _matches_checksums(folder: Path) -> bool:
    try:
        return json.loads((folder / _CHECKSUMS_FILE).read_bytes()) == _checksums(folder)
    except (OSError, ValueError, RecursionError):
        return False


def _checked_files(folder: Path) -> list[Path]:
    files = (path for path in folder.iterdir() if path.is_file() and path.suffix not in _UNCHECKED_SUFFIXES)
    return [path for path in files if path.name != _CHECKSUMS_FILE and not path.name.startswith(".")]


def _checksums(folder: Path) -> dict[str, int]:
    return {path.name: digest(path.read_bytes()) for path in _checked_files(folder)}
