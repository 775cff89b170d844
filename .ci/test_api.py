"""Plants each kind of change in a small crate and a small package, and sees what api.py says."""

import subprocess
import sys
from pathlib import Path

import pytest

CRATE = """
pub trait Experts {
    const WIDTH: usize = 1;
    fn run(&self, rows: usize);
    fn name(&self) -> u8 { 0 }
}
pub trait Source { fn next(&self); }
pub use std as base;
pub struct Block;
impl Block { pub fn forward(&self, rows: usize) {} }
"""
CRATE_CHANGES = [
    ("fn name(", "fn more(&self) {} fn name(", None),
    ("fn run(&self, rows: usize);", "fn run(&self, rows: usize) {}", None),
    ("pub struct", "pub trait New { fn must(&self); } pub struct", None),
    ("fn name(", "fn more(&self); fn name(", "Experts: requires more"),
    ("fn name(", "type Row; fn name(", "Experts: requires Row"),
    ("-> u8 { 0 }", "-> u8;", "Experts: requires name"),
    ("usize = 1;", "usize;", "Experts: requires WIDTH"),
    ("fn name(&self) -> u8 { 0 }", "", "Experts: fn name"),
    ("run(&self, rows: usize)", "run(&self, rows: u32)", "Experts: fn run"),
    ("trait Experts", "trait Experts: Send", "pub trait Experts"),
    ("fn next(&self);", "fn next(&self); fn map<T>(&self) {}", "Source: dyn compatible"),
    ("pub use std as base;", "", "base: re-exported"),
    ("pub fn forward", "fn forward", "Block: pub fn forward"),
]

PACKAGE = """
# __init__.py
from ._native import Lost, Moe
__all__ = ["Lost", "Moe"]
# _native.pyi
class Lost(RuntimeError): ...
class Moe:
    def __new__(cls, spec: int) -> Moe: ...
    def route(self, logits: int, layout: int = 0, *, bias: int = 1) -> int: ...
    @staticmethod
    def load(path: str) -> Moe: ...
    @property
    def top_k(self) -> int: ...
# engine.py
__all__ = ["Swapped", "swap"]
@dataclass(kw_only=True)
class Swapped:
    layer: int
    _hook: int = field(default=0, init=False)
def swap(model, **options): ...
def unlisted(): ...
# ops.py
@_op("sort", fake)
def _sort(ids, block=1): ...
"""
PACKAGE_CHANGES = [
    ("bias: int = 1", "bias: int = 1, mask: int = 2", None),
    ("layout: int = 0,", "layout: int = 0, more: int = 0,", None),
    (", *, bias", ", bias", None),
    ("spec: int", "spec: int = 0", None),
    ("    @property", "    def new(self, needed): ...\n    @property", None),
    ("def unlisted(): ...", "", None),
    ("_hook", "_callback", None),
    ("def _sort(", "def _order(", None),
    (", *, bias: int = 1", "", "route: takes bias by name"),
    ("logits", "scores", "route: takes logits by name"),
    ("layout: int = 0,", "more: int = 0, layout: int = 0,", "takes layout as argument 2"),
    ("layout: int = 0, *", "*, layout: int = 0", "takes layout as argument 2"),
    ("spec: int", "spec: int, /", "Moe(): takes spec by name"),
    ("bias: int = 1", "bias: int = 2", "route: defaults bias to 1"),
    ("bias: int = 1", "bias: int = 1, mask: int", "route: requires mask"),
    ("    @staticmethod\n    def load(", "    def load(self, ", "load: needs no instance"),
    ("    @property\n", "", "top_k: attribute"),
    ("(RuntimeError)", "(Exception)", "Lost: derives from RuntimeError"),
    ('["Lost", ', "[", "moeity.Lost: class"),
    ("def swap(", "def replace(", "moeity.engine.swap: callable"),
    (", **options", "", "swap: takes more keywords"),
    ("layer: int", "layer: int\n    group: int", "Swapped(): requires group"),
    ('_op("sort"', '_op("order"', "torch.ops.moeity.sort: callable"),
    ("block=1", "rows=1", "torch.ops.moeity.sort: takes block by name"),
    ("# ops.py", "# operators.py", "moeity.ops: registers ops"),
]


def write_crate(source, folder):
    command = ["rustdoc", "-", "--edition=2024", "--crate-name=moeity_candle", "-o", folder]
    subprocess.run(command, input=source.encode(), check=True)


def write_package(source, folder):
    folder.mkdir(parents=True)
    for file in source.split("\n# ")[1:]:
        name, _, text = file.partition("\n")
        (folder / name).write_text(text)


def api(kind, folder, listing, *flags):
    command = [sys.executable, Path(__file__).with_name("api.py"), kind, folder, *flags]
    return subprocess.run([*command, "--listing", listing], capture_output=True, text=True)


@pytest.fixture(scope="module")
def snapshot(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    listing = folder / "api.txt"
    listing.touch()
    write_crate(CRATE, folder / "doc")
    write_package(PACKAGE, folder / "moeity")
    api("candle", folder / "doc", listing, "--update")
    api("python", folder / "moeity", listing, "--update")
    return listing.read_text()


def judge(kind, folder, snapshot, broken):
    listing = folder.with_name("api.txt")
    listing.write_text(snapshot)
    ran = api(kind, folder, listing, "--update")
    assert (ran.returncode, ran.stderr) == (1 if broken else 0, "")
    if broken:
        assert broken in ran.stdout and listing.read_text() == snapshot


@pytest.mark.skipif(
    b"rustdoc 1.95." not in subprocess.check_output(["rustdoc", "--version"]),
    reason="the pages are read as rustdoc 1.95 prints them",
)
@pytest.mark.parametrize(("old", "new", "broken"), CRATE_CHANGES)
def test_a_change_to_a_crate(snapshot, tmp_path, old, new, broken):
    assert CRATE.count(old) == 1
    write_crate(CRATE.replace(old, new), tmp_path / "doc")
    judge("candle", tmp_path / "doc", snapshot, broken)


@pytest.mark.parametrize(("old", "new", "broken"), PACKAGE_CHANGES)
def test_a_change_to_a_package(snapshot, tmp_path, old, new, broken):
    assert PACKAGE.count(old) == 1
    write_package(PACKAGE.replace(old, new), tmp_path / "moeity")
    judge("python", tmp_path / "moeity", snapshot, broken)
