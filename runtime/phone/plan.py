"""What to push to the phone, and the commands that run it there."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from backends.catalog import find_backend
from runtime import bundle
from runtime.phone import fit
from runtime.phone.adb import Adb
from runtime.phone.libraries import Libraries
from runtime.records.manifest import Manifest
from runtime.records.program import PHONE_PTE
from runtime.system.errors import Refusal

FOLDER = "/data/local/tmp/halfbyte"  # adb's shell may run programs only under /data/local/tmp


@dataclass(frozen=True)
class Plan:
    adb: Adb
    manifest: Manifest
    runner: Path
    abi: str
    files: list[Path]
    libraries: Libraries | None

    @property
    def soc(self) -> str | None:
        """None for a bundle that runs on any CPU."""
        return self.manifest.target.required_soc if self.manifest.target else None

    def check_phone(self, soc: str | None) -> None:
        """`soc` stands in for a phone that does not name its own."""
        if self.soc:
            fit.check_soc(self.soc, self.adb.run(self.adb.getprop(fit.SOC)) or soc)
        fit.check_abi(self.abi, self.adb.run(self.adb.getprop(fit.ABI)))

    def install(self, scratch: Path) -> list[list[str]]:
        files = self.files + (self.libraries.paths(scratch) if self.libraries else [])
        return [
            self.adb.shell(["mkdir", "-p", FOLDER]),
            self.adb.push(files, FOLDER),
            self.adb.shell(["chmod", "755", f"{FOLDER}/{self.runner.name}"]),
        ]

    def generate(self, prompt: Sequence[int], limit: int) -> list[str]:
        """The prompt goes as ids, so that the phone reads exactly what the eager model does."""
        ids, stops = (",".join(map(str, tokens)) for tokens in (prompt, self.manifest.stop_tokens))
        # Android's loader reads the first path, and the HTP's reads the second.
        start = ["env", f"LD_LIBRARY_PATH={FOLDER}", f"ADSP_LIBRARY_PATH={FOLDER}", f"./{self.runner.name}"]
        flags = ["--ids", ids, "--stop", stops, "--max_new_tokens", str(limit)]
        return self.adb.shell(["cd", FOLDER], [*start, PHONE_PTE, *flags])


def make_plan(folder: Path, runner: Path, qnn_libs: Path | None, serial: str | None) -> Plan:
    """Everything that can be refused without the phone is refused here."""
    if not bundle.is_bundle(folder):
        raise Refusal(f"{folder} is not a bundle. Give the folder that export.llama wrote.")
    manifest = bundle.read_manifest(folder)
    if manifest.target is None or PHONE_PTE not in manifest.files:
        raise Refusal(f"{folder} has no {PHONE_PTE}. Export it with --model {folder / bundle.QUANTIZED}.")
    libraries = find_backend(manifest.target.backend).phone_libraries(manifest.target, qnn_libs)
    abi = fit.runner_abi(runner)
    names = [PHONE_PTE, *(name for name in manifest.files if name.startswith("tokenizer"))]
    bundle.require_intact(folder, manifest, [*names, *bundle.checkpoint_files(manifest)])
    files = [*(folder / name for name in names), runner, *sorted(runner.parent.glob("*.so"))]
    return Plan(Adb(serial), manifest, runner, abi, files, libraries)
