"""ComfyUI's pictures as Pillow's, and as thumbnails. Pillow comes with ComfyUI."""

import base64
import io

import torch
from PIL import Image

_THUMBNAIL = (256, 256)


def small_jpeg(images: torch.Tensor) -> str:
    """The first image as a JPEG thumbnail in a data URL."""
    image, file = to_pillow(images[0]), io.BytesIO()
    image.thumbnail(_THUMBNAIL)
    image.save(file, "JPEG", quality=85)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


def to_pillow(picture: torch.Tensor) -> Image.Image:
    return Image.fromarray((as_shown(picture) * 255).round().byte().numpy())


def as_shown(picture: torch.Tensor) -> torch.Tensor:
    """Red, green and blue, each from 0 to 1."""
    colours = picture.expand(-1, -1, 3) if picture.shape[-1] == 1 else picture[..., :3]
    return colours.cpu().float().nan_to_num().clamp(0, 1)
