from .. import core
from ..core.basics.wording import counted
from ..host.sweeps.grid import Item, naming
from ..host.sweeps.sizes import swept_size
from . import schema
from .node import ListNode, Result
from .profiles import Calibrate
from .schema import Input, Output


class SampleGrid(ListNode):
    TITLE = "Sample Grid"
    DESCRIPTION = (
        "Samples each model of a sweep with the same seed and prompt, and lays the pictures side by side with their "
        "values. Only one model is in memory at a time."
    )
    NEEDS_COMFY = True
    INPUTS = {
        "state_dict": schema.state_dict("The models to compare: any node after a Sweep."),
        "positive": Input("CONDITIONING", "As for KSampler.", is_required=True),
        "negative": Input("CONDITIONING", "As for KSampler.", is_required=True),
        "latent_image": Input("LATENT", "As for KSampler.", is_required=True),
        "vae": Input("VAE", "Without it, a checkpoint's own is used, or else the grid shows rough previews."),
        "seed": Input(
            "INT",
            "The same for every picture.",
            0,
            options={"min": 0, "max": 2**64 - 1, "control_after_generate": False},
        ),
        "steps": schema.number("As for KSampler.", 20, 1, 10000),
        "cfg": schema.number("As for KSampler.", 8.0, 0, 100),
        "sampler_name": Calibrate.INPUTS["sampler_name"],
        "scheduler": Calibrate.INPUTS["scheduler"],
        "denoise": schema.number("As for KSampler.", 1.0, 0, 1),
        "patches_from": Input(
            "MODEL", "The end of your usual chain. Each model gets its LoRAs, shift and options, and not its weights."
        ),
        "sampler": Input("SAMPLER", "As for SamplerCustom. It takes the place of `sampler_name`."),
        "sigmas": Input("SIGMAS", "As for SamplerCustom. They take the place of `steps`, `scheduler` and `denoise`."),
        "reference": schema.state_dict("A model to measure each picture against, such as the unquantized one.", False),
    }
    OUTPUTS = (
        Output("grid", "IMAGE", "One picture, with the values along its edges. Of a video, it has the middle frame."),
        Output("images", "IMAGE", "Each result's own pictures or frames.", is_list=True),
        Output("latents", "LATENT", "Each result, as KSampler gives it.", is_list=True),
    )

    def run(self, items: list[Item]) -> Result:
        from ..host.comfy.sample_grid import sample_grid

        report = core.Report()
        return report, sample_grid(items, self.label, self.node_id, report)


class PictureGrid(ListNode):
    TITLE = "Picture Grid"
    DESCRIPTION = "Lays the pictures or clips that any nodes made after a Sweep side by side, with their values."
    NEEDS_COMFY = True
    INPUTS = {
        "images": Input("IMAGE", "From any node after a Sweep, such as VAE Decode.", is_required=True),
        "reference": Input("IMAGE", "The picture or clip to measure each against."),
    }
    OUTPUTS = (Output("grid", "IMAGE", "The grid. Of clips it is a clip, and of batches a batch."),)

    def run(self, items: list[Item]) -> Result:
        from ..host.comfy.picture_grid import Tile, distance, picture_grid

        tiles = []
        for number, item in enumerate(items, 1):
            with naming(item.cell):
                off = distance(item.inputs["images"], item.inputs["reference"])
            size = swept_size(self.prompt, self.prompt[self.node_id]["inputs"]["images"][0], item.cell)
            tiles.append(Tile(item.inputs["images"], item.cell, str(number), off, size))
        report = core.Report([("Laid out", counted(len(tiles), "result"))])
        return report, (picture_grid(tiles, report),)
