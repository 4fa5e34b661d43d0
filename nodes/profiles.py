from typing import Any

from .. import core, host
from ..host import catalogue, saved_files, targets
from ..host.catalogue import PROFILES
from ..host.sweeps import names
from ..host.watch import digest, stamp
from . import schema
from .bridges import Bridge
from .node import Node, Result
from .schema import PROFILE, Input, Output

_PROFILE = Output("profile", PROFILE, "Wire it into Prune, Quantize or Quantize to Budget.")


class Calibrate(Bridge):
    TITLE = "Calibrate"
    DESCRIPTION = (
        "Samples for a few steps, and measures how much each block and each layer matters for your prompt. "
        "The model is left as it was."
    )
    INPUTS = {
        "model": Input("MODEL", "The model to measure. It may be quantized.", is_required=True),
        "positive": Input("CONDITIONING", "A prompt like those that you will use.", is_required=True),
        "negative": Input("CONDITIONING", "As for KSampler.", is_required=True),
        "latent_image": Input("LATENT", "An empty latent of your usual size.", is_required=True),
        "steps": schema.number("They span the whole schedule, so a few are enough.", 4, 1, 200),
        "cfg": schema.number("As for KSampler.", 1.0, 0, 100),
        "sampler_name": Input(lambda: host.current().choices("sampler_name"), "As for KSampler.", "euler"),
        "scheduler": Input(lambda: host.current().choices("scheduler"), "As for KSampler.", "simple"),
        "sample_seed": schema.number("The seed of the noise.", 0, 0, 2**32 - 1),
    }
    OUTPUTS = (_PROFILE,)

    def run(self, **inputs: Any) -> Result:
        from ..host.comfy.sampling import calibrate

        profile = calibrate(**inputs)
        host.session().last_runs.remember(self.prompt, self.node_id, (profile,))
        return _result(profile)


class AddProfiles(Node):
    TITLE = "Add Profiles"
    DESCRIPTION = "Adds up two profiles of one model, as if both prompts had been measured in one run."
    INPUTS = {name: Input(PROFILE, "A profile.", is_required=True) for name in ("profile_a", "profile_b")}
    OUTPUTS = (_PROFILE,)

    def run(self, profile_a: core.Profile, profile_b: core.Profile) -> Result:
        return _result(profile_a + profile_b)


class SaveProfile(Node):
    TITLE = "Save Profile"
    DESCRIPTION = f"Writes a profile into output/{PROFILES}, so that a workflow can use it without a sampler."
    OUTPUT_NODE = True
    INPUTS = {
        "profile": Input(PROFILE, "The profile to write.", is_required=True),
        "filename": schema.text("If it exists, a number is added.", "profile"),
    }
    OUTPUTS = (_PROFILE,)

    def run(self, profile: core.Profile, filename: str, dry_run: bool = False) -> Result:
        parts = saved_files.filename_parts(names.filled_in(filename, self.cell))
        target = host.current().output_folder().joinpath(PROFILES, *parts)
        saved = core.save_profile(profile, target, dry_run=dry_run, avoid=host.current().namesakes)
        if not dry_run:
            saved_files.watch(self.TITLE, filename, saved)
            output = targets.PlannedOutput(saved.path, self.node_id, self.label, "stop")
            targets.written(self.prompt).append((output, False))
        return saved_files.report_of(saved), (profile,)

    def plan(self, profile: core.Profile, filename: str) -> Result:
        return self.run(profile, filename, dry_run=True)

    @classmethod
    def IS_CHANGED(cls, filename: str | None = INPUTS["filename"].default, **_: object) -> str:
        return saved_files.changes(cls.TITLE, filename)


class LoadProfile(Node):
    TITLE = "Load Profile"
    DESCRIPTION = f"Reads a saved profile from models/{PROFILES} or output/{PROFILES}. It needs no ComfyUI."
    INPUTS = {
        "file": Input(lambda: catalogue.model_names(profiles=True), "A file that Save Profile wrote.", is_required=True)
    }
    OUTPUTS = (_PROFILE,)

    def run(self, file: str) -> Result:
        return _result(core.load_profile(catalogue.locate(file), file.replace("\\", "/")))

    @classmethod
    def check(cls, widgets: dict[str, Any]) -> None:
        if "file" in widgets:
            catalogue.locate(widgets["file"])

    @classmethod
    def VALIDATE_INPUTS(cls, file: str | None = None) -> bool | str:
        return cls._validation_result(file=file)

    @classmethod
    def IS_CHANGED(cls, file: str | None = None, **_: object) -> str | float:
        return float("nan") if file is None else digest([stamp(catalogue.locate(file))])


def _result(profile: core.Profile) -> Result:
    return profile.report, (profile,)
