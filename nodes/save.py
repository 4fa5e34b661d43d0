import os
from typing import Any

from .. import core, host
from ..core.toolkit import CONTAINERS, IF_EXISTS, QUANT_LAYOUTS, comfy_warnings, container_for, shard_limit
from ..host import saves
from ..host.recipes.recipe import embedded_metadata
from . import schema
from .node import Node, Result
from .schema import STATE_DICT, Output


class Save(Node):
    TITLE = "Save"
    DESCRIPTION = (
        "Runs the graph in one streaming pass and writes it under the output folder. The file appears only once "
        "it is complete and checked."
    )
    OUTPUT_NODE = True
    INPUTS = {
        "state_dict": schema.state_dict("The model to write."),
        "filename": schema.text(
            "A bare name goes by content to checkpoints, diffusion_models, loras, vae or clip, where the stock "
            "loaders list it. A name with a folder, such as `merges/x` or `./x`, is taken as written.",
            "weightloom",
        ),
        "shard_size": schema.text(
            "Empty for one file; a size such as `5GB` or `500MiB`; or `tensor` for one file a tensor."
        ),
        "as_folder": schema.switch(
            "Write a folder with config.json and the other side files. Shards always do.", False
        ),
        "format": schema.choice(
            "`pytorch` writes pickles, which hold no metadata. A `filename` that ends in `.gguf` means `gguf`.",
            CONTAINERS,
        ),
        "quant_layout": schema.choice(
            "How scales are spelled. Every ComfyUI reads `legacy`, which holds only scaled fp8_e4m3fn. "
            "`tagged` holds all formats, and 0.3.64 cannot read it. `auto` is legacy where it can be.",
            QUANT_LAYOUTS,
        ),
        "if_exists": schema.choice("`number` adds _2, _3 and so on. `replace` swaps in the finished file.", IF_EXISTS),
        "embed_workflow": schema.switch("Store this workflow in the file, so that dropping it opens the graph.", True),
        "full_hash": schema.switch(
            "Record each source's SHA-256 in the recipe. It reads every source once more.", False
        ),
    }
    OUTPUTS = (
        Output("state_dict", STATE_DICT, "The input, unchanged."),
        Output("path", "STRING", "The saved file or folder, relative to the output folder."),
    )

    def run(
        self, state_dict: core.StateDict, filename: str, embed_workflow: bool, full_hash: bool, **options: Any
    ) -> Result:
        path, current = saves.path_for(state_dict, filename), host.current()

        def save() -> core.Saved:
            verdict = _verdict(state_dict, filename, options["format"], options["quant_layout"])
            with current.progress(self.label) as progress:
                embedded = {}
                if embed_workflow and current.embeds_workflows and self.prompt:
                    drawing, sources = self.extra_pnginfo.get("workflow"), state_dict.sources
                    embedded = embedded_metadata(self.prompt, drawing, self.node_id, sources, full_hash, progress)
                saved = core.save(
                    state_dict, path, embedded=embedded, progress=progress, avoid=current.namesakes, **options
                )
            saved.report.insert(1, verdict)
            return saved

        saved = saves.once(state_dict, repr((path, embed_workflow, full_hash, options)), save)
        saves.watch(self.TITLE, filename, saved)
        return _result(state_dict, saved)

    def plan(
        self, state_dict: core.StateDict, filename: str, embed_workflow: bool, full_hash: bool, **options: Any
    ) -> Result:
        path = saves.path_for(state_dict, filename)
        return _result(state_dict, core.save(state_dict, path, dry_run=True, avoid=host.current().namesakes, **options))

    def preview(self, state_dict: core.StateDict, filename: str, format: str, quant_layout: str, **_: Any) -> Result:
        report = core.Report(warnings=comfy_warnings(state_dict))
        report.extend(_verdict(state_dict, filename, format, quant_layout))
        return report, ()

    @classmethod
    def check(cls, widgets: dict[str, Any]) -> None:
        if "filename" in widgets:
            saves.filename_parts(widgets["filename"])
        shard_limit(widgets.get("shard_size", ""))

    @classmethod
    def VALIDATE_INPUTS(cls, filename: str | None = None) -> bool | str:
        return cls._verdict(filename=filename)  # ComfyUI would repeat the message for each further input named here

    @classmethod
    def IS_CHANGED(cls, filename: str | None = INPUTS["filename"].default, **_: object) -> str:
        return saves.changes(cls.TITLE, filename)


def _verdict(state_dict: core.StateDict, filename: str, format: str, quant_layout: str) -> core.Report:
    container = container_for(filename, format)
    container.spell(state_dict, quant_layout, core.Report())  # raises if that kind of file cannot hold it
    return host.current().verdict(state_dict, quant_layout, stops=True, is_gguf=container.name == "gguf")


def _result(state_dict: core.StateDict, saved: core.Saved) -> Result:
    path = saved.path.relative_to(os.path.abspath(host.current().output_folder()))
    return saves.report_of(saved), (state_dict, path.as_posix())
