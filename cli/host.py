from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ..host import Host
from ..host.catalogue import PROFILES

# As in ComfyUI: folders with a second name, and those under the output folder that also hold models.
OLDER_NAMES = {"diffusion_models": "unet", "text_encoders": "clip"}
IN_OUTPUT = {
    "checkpoints": "checkpoints",
    "diffusion_models": "diffusion_models",
    "loras": "loras",
    "vae": "vae",
    PROFILES: PROFILES,
    "text_encoders": "clip",
}


@dataclass
class FolderHost(Host):
    models: Path | None  # shaped like ComfyUI's `models`
    output: Path
    aliases: Mapping[str, Path] = field(default_factory=dict)

    def model_folders(self) -> dict[str, list[Path]]:
        if self.models is None:
            return {}
        folders = {path.name: [path] for path in self.models.glob("*") if path.is_dir()}
        for kind, older in OLDER_NAMES.items():
            folders.setdefault(kind, []).extend(folders.get(older, ()))
        for kind, name in IN_OUTPUT.items():
            folders.setdefault(kind, []).append(self.output / name)
        return folders

    def output_folder(self) -> Path:
        return self.output


def default_base() -> Path:
    """The ComfyUI that this pack sits in, or else the current folder."""
    pack = Path(__file__).parents[1]
    return pack.parents[1] if pack.parent.name == "custom_nodes" else Path()
