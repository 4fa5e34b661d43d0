import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import comfy.model_management
import comfy.samplers
import comfy.sd
import comfy.utils
import folder_paths
from comfy.cli_args import args
from comfy_execution.utils import get_executing_context
from server import PromptServer

import nodes

from ...core import Report, StateDict
from ...core.basics.printable import printable
from ...core.engine import Progress
from ...core.files.containers import container_of
from ...core.files.containers.container import Loader
from ...core.files.containers.gguf.loader import COMFYUI_GGUF
from .. import Host
from ..catalogue import PROFILES
from ..saved_files import viewed_file
from .handover import total_ram
from .trials.gguf import gguf_verdict
from .trials.verdict import verdict

_NOT_MODELS = ("custom_nodes", "configs", "datasets")


class ComfyHost(Host):
    embeds_workflows = not args.disable_metadata

    def model_folders(self) -> dict[str, list[Path]]:
        kinds = [kind for kind in folder_paths.folder_names_and_paths if kind not in _NOT_MODELS]
        folders = {kind: [Path(root) for root in folder_paths.get_folder_paths(kind)] for kind in kinds}
        return folders | {PROFILES: [Path(folder_paths.models_dir, PROFILES), self.output_folder() / PROFILES]}

    def output_folder(self) -> Path:
        return Path(folder_paths.get_output_directory())

    def shown(self, path: Path) -> str:
        return Path(os.path.relpath(path, self.output_folder().parent)).as_posix()

    def choices(self, name: str) -> list[str]:
        return {
            "clip_type": [kind.name.lower() for kind in comfy.sd.CLIPType],
            "sampler_name": list(comfy.samplers.KSampler.SAMPLERS),
            "scheduler": list(comfy.samplers.KSampler.SCHEDULERS),
        }[name]

    def total_ram(self) -> int:
        return total_ram()

    def place_in_list(self) -> int:
        context = get_executing_context()
        return (context and context.list_index) or 0

    def running_graph(self) -> dict[str, Any]:
        context, running = get_executing_context(), list(PromptServer.instance.prompt_queue.currently_running.values())
        return next((prompt for _, id, prompt, *_ in running if not context or id == context.prompt_id), {})

    def input_of(self, node_type: str, name: str) -> tuple[Any, Mapping[str, Any]]:
        declared = nodes.NODE_CLASS_MAPPINGS[node_type].INPUT_TYPES() if node_type in nodes.NODE_CLASS_MAPPINGS else {}
        found = {**declared.get("required", {}), **declared.get("optional", {})}.get(name, ["*"])
        kind, options = found[0], found[1] if len(found) > 1 else {}
        return options.get("options", kind) if kind == "COMBO" else kind, options

    def ignores(self, node_type: str, name: str) -> bool:
        node = nodes.NODE_CLASS_MAPPINGS.get(node_type)
        if node is None or node_type.startswith("Weightloom") or getattr(node, "ACCEPT_ALL_INPUTS", False):
            return False
        declared = node.INPUT_TYPES()
        # Some packs answer `in` for any name. An input that grows has members such as `images.image0`.
        groups = (declared.get(group, {}) for group in ("required", "optional", "hidden"))
        return not any(name in group or name.partition(".")[0] in group for group in groups)

    def saved_before_stop(self, node_id: str, paths: Sequence[Path]) -> None:
        names, server = list(map(self.shown, paths)), PromptServer.instance
        logging.info(printable(f"Weightloom: saved before the run stopped: {', '.join(names)}"))
        message = {"prompt_id": get_executing_context().prompt_id, "node": node_id, "names": names}
        server.send_sync("weightloom_saved", message | {"paths": list(map(viewed_file, paths))}, server.client_id)

    def verdict(
        self, state_dict: StateDict, loader: Loader | None = None, quant_layout: str = "auto", stops: bool = False
    ) -> Report:
        if (loader or container_of(state_dict).loader) is COMFYUI_GGUF:
            return gguf_verdict(state_dict, stops)
        return verdict(state_dict, quant_layout, stops)

    @contextmanager
    def progress(self, label: str) -> Iterator[Progress]:
        bar = comfy.utils.ProgressBar(1)
        with super().progress(label) as console:

            def advance(done: int, total: int) -> None:
                comfy.model_management.throw_exception_if_processing_interrupted()  # the bar's own check is throttled
                bar.update_absolute(done, max(total, 1))
                console(done, total)

            yield advance
