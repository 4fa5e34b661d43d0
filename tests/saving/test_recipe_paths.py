import json
import random
from pathlib import Path, PurePosixPath, PureWindowsPath

import pytest

from support import models
from support.graphs import Graph
from support.tensors import assert_same, metadata_of, read_all, written
from weightloom.cli.main import main
from weightloom.host.recipes.local_paths import PathCutter

DOCKER = PathCutter(PurePosixPath("/root"), [PurePosixPath("/app")])
LINUX = PathCutter(PurePosixPath("/home/me"), [PurePosixPath("/big/ai stuff/ComfyUI")])
WINDOWS = PathCutter(PureWindowsPath(r"C:\Users\Jo Q. Public"), [PureWindowsPath(r"D:\AI, new\ComfyUI")])


@pytest.mark.parametrize("cutter", [DOCKER, LINUX, WINDOWS])
@pytest.mark.parametrize(
    "text",
    [
        "checkpoints/roots_v2.safetensors",
        "checkpoints/root/x.safetensors",
        "checkpoints/a (v2)/home/me/x.safetensors",
        "checkpoints\\root\\x.safetensors",
        "loras/apple_style.safetensors",
        "./app/x",
        "/imagine a loom, black/white, 16/9 wide",
        "/imagine/a/loom",
        "/roots/and/apples/",
        "/home",
        "// all blocks\n* = 1 // and/or",
        "https://a.b/home/me/c?next=/tmp/d/e",
        r"artist \(style\), a:\(b\), \\(c\\)",
        "plan B:/ or C:\\ as you like",
        "yay~/ok/",
    ],
)
def test_text_that_is_no_local_path_stays(cutter, text):
    assert cutter.cut(text) == text


@pytest.mark.parametrize(
    ("cutter", "text", "expected"),
    [
        (DOCKER, "/app/input/cat.png", "cat.png"),
        (DOCKER, "from /root/a/b.png, black/white, 16/9 wide", "from b.png, black/white, 16/9 wide"),
        (DOCKER, "/tmp/out is black/white", "out is black/white"),
        (DOCKER, "/tmp/a.png or loras/b.pt", "a.png or loras/b.pt"),
        (DOCKER, "/tmp/a,/tmp/b/c\n/mnt/d/e", "a,c\ne"),
        (DOCKER, "/mnt/my old disk/cat.png", "cat.png"),
        (DOCKER, "see /Users/Jo Smith/My Pictures/cat.png now", "see cat.png now"),
        (DOCKER, "path=~/a/b.png (file:///home/jo/c.png)", "path=b.png (c.png)"),
        (LINUX, "in /big/ai stuff/ComfyUI/input/cat.png now", "in cat.png now"),
        (LINUX, "/big/other/cat.png", "cat.png"),
        (LINUX, "it is in /home/me.", "it is in ~."),
        (WINDOWS, r"C:\Users\Jo Q. Public\my pictures\cat.png", "cat.png"),
        (WINDOWS, "see c:/users/jo q. public/cat.png", "see cat.png"),
        (WINDOWS, r"C:\Users\Jo Q. Public", "~"),
        (WINDOWS, r'"D:\AI, new\ComfyUI\models/loras\x.pt"', '"x.pt"'),
        (WINDOWS, r"E:\a\b.png and F:\c d\e.png, black/white", "b.png and e.png, black/white"),
        (WINDOWS, r"E:\a\b by artist_\(style\)", r"b by artist_\(style\)"),
        (WINDOWS, r'{"file": "E:\\a\\b.png"}', '{"file": "b.png"}'),
        (WINDOWS, r"on \\nas\share\b.png or \\?\E:\a\c.png", "on b.png or c.png"),
        (LINUX, "D:/ai stuff/Name/out", "out"),
        (LINUX, r"D:\Last, First\x.png", "x.png"),
        (LINUX, "see D:/ai stuff/Dr. Last, First/john.doe work/x.png now", "see x.png now"),
        (LINUX, r"D:\(old) mine\Name\(2) x.png", "(2) x.png"),
        (LINUX, "/mnt/this is mine/Name/x.png", "x.png"),
        (LINUX, "D://ai//Name//x.png", "x.png"),
        (LINUX, "//nas/Name/x.png", "x.png"),
        (LINUX, "/pool/last, first/x.png", "x.png"),
        (LINUX, r"%USERPROFILE%\Name\x.png or ../../Name/y.png", "x.png or y.png"),
        (LINUX, r"in C:\Users\Jo Smith or /home/jo", "in ~ or ~"),
        (WINDOWS, "保存在E:\\模型\\猫.png", "保存在猫.png"),
    ],
)
def test_a_local_path_is_cut_to_its_last_name(cutter, text, expected):
    assert cutter.cut(text) == expected


def test_no_model_name_changes_whatever_its_folders_are_called():
    draw, words = random.Random(0), ["root", "roots", "app", "apple", "home", "me", "tmp", "big", "a b", "x (1)", "C"]
    for _ in range(500):
        name = draw.choice("/\\").join(["loras", *draw.choices(words, k=draw.randint(1, 4))]) + ".safetensors"
        assert DOCKER.cut(name) == LINUX.cut(name) == WINDOWS.cut(name) == name


def saved_with(note, name="checkpoints/a.safetensors"):
    written(Path("models", name), models.wan())
    graph = Graph()
    graph.add("Save", graph.add("Metadata", graph.load(name), description=note), filename="./made")
    Path("w.json").write_text(json.dumps(graph))
    assert main(["run", "w.json", "--models", "models", "--output", "output"]) == 0
    return json.loads(metadata_of("output/made.safetensors")["prompt"])["2"]["inputs"]["description"]


def test_a_recipe_replays_when_the_home_folder_begins_a_models_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", "/root")
    note = "/imagine a loom, black/white, 16/9 wide"
    assert saved_with(note, "checkpoints/roots_v2.safetensors") == note
    assert main(["run", "output/made.safetensors", "--models", "models", "--output", "output"]) == 0
    assert_same(read_all(Path("output/made_2.safetensors")), models.wan())


def test_a_huge_note_is_stored(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    note = "/x" * 500_000 + "\nx"
    assert saved_with(note) == note
