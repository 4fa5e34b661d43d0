from .. import core
from ..host.sweeps.grid import Item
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
