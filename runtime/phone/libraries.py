"""The native libraries that go to a phone beside a program, in a folder or in an archive."""

import zipfile
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Libraries:
    source: Path
    members: tuple[str, ...]  # paths inside the source

    @property
    def is_archive(self) -> bool:
        return self.source.is_file()

    def paths(self, scratch: Path) -> list[Path]:
        """Where the files are, after `unpack`."""
        return [(scratch if self.is_archive else self.source) / member for member in self.members]

    def unpack(self, scratch: Path) -> None:
        if self.is_archive:
            with zipfile.ZipFile(self.source) as archive:
                archive.extractall(scratch, self.members)
