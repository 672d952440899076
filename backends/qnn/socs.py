"""The chips that ExecuTorch can compile for, and what each HTP generation lacks."""

import re
from dataclasses import dataclass

from runtime.errors import Refusal


@dataclass(frozen=True)
class Soc:
    model: str
    htp: int
    marketing: tuple[str, ...] = ()

    @property
    def has_blocks(self) -> bool:
        """LPBQ weights."""
        return self.htp >= 69

    @property
    def shares_weights(self) -> bool:
        """Between the methods of one file."""
        return self.htp >= 73

    @property
    def has_wide_matmul(self) -> bool:
        """16 by 16 bits, which a 16-bit cache needs."""
        return self.htp >= 73


SOCS = (
    Soc("SM8350", 68, ("888",)),
    Soc("SA8295", 68),
    Soc("QCM6490", 68),
    Soc("SM8450", 69, ("8 Gen 1",)),
    Soc("SM8475", 69, ("8+ Gen 1",)),
    Soc("SXR2230P", 69),
    Soc("SM8550", 73, ("8 Gen 2",)),
    Soc("SC8380XP", 73, ("X Elite",)),
    Soc("SA8255", 73),
    Soc("QCS9100", 73),
    Soc("SSG2115P", 73),
    Soc("SSG2125P", 73),
    Soc("SXR1230P", 73),
    Soc("SM8650", 75, ("8 Gen 3",)),
    Soc("SM8750", 79, ("8 Elite",)),
    Soc("SXR2330P", 79),
    Soc("SM8850", 81, ("8 Elite Gen 5",)),
    Soc("SM8845", 81, ("8 Gen 5",)),
    Soc("SA8797", 81),
    Soc("SAR2230P", 81),
    Soc("SW6100", 81),
)


def find_soc(name: str) -> Soc:
    def key(text: str) -> str:
        return re.sub(r"snapdragon|[\s_-]", "", text.lower()).replace("plus", "+")

    for soc in SOCS:
        if key(name) in map(key, (soc.model, *soc.marketing)):
            return soc
    raise Refusal(f"Unknown SoC {name!r}. Choose from {', '.join(soc.model for soc in SOCS)}.")
