"""The chips that ExecuTorch can compile for, and what each HTP generation lacks."""

import re
from dataclasses import dataclass

from runtime.system.errors import Refusal


@dataclass(frozen=True)
class Soc:
    model: str
    htp: int
    marketing: tuple[str, ...] = ()
    vtcm_megabytes: int = 8  # the HTP's own memory, for which a program is scheduled

    @property
    def has_blocks(self) -> bool:
        """LPBQ weights."""
        return self.htp >= 69

    @property
    def has_float16(self) -> bool:
        return self.htp >= 69

    @property
    def shares_weights(self) -> bool:
        """Between the methods of one file."""
        return self.htp >= 73

    @property
    def has_wide_matmul(self) -> bool:
        """16 by 16 bits, which a 16-bit cache needs."""
        return self.htp >= 73

    @property
    def has_cycle_estimate(self) -> bool:
        """From QNN 2.53's compiler. None of these is a phone's chip, but each has the HTP generation of one."""
        return self.model in ("SA8255", "QCS9100", "SA8797", "SAR2230P")


SOCS = (
    Soc("SM8350", 68, ("888", "888+"), vtcm_megabytes=4),
    Soc("SA8295", 68),
    Soc("QCM6490", 68, vtcm_megabytes=2),
    Soc("SM8450", 69, ("8 Gen 1",)),
    Soc("SM8475", 69, ("8+ Gen 1",)),
    Soc("SXR2230P", 69),
    Soc("SM8550", 73, ("8 Gen 2",)),
    Soc("SC8380XP", 73, ("X Elite",)),
    Soc("SA8255", 73),
    Soc("QCS9100", 73),
    Soc("SSG2115P", 73, vtcm_megabytes=2),
    Soc("SSG2125P", 73, vtcm_megabytes=2),
    Soc("SXR1230P", 73, vtcm_megabytes=2),
    Soc("SM8650", 75, ("8 Gen 3",)),
    Soc("SM8750", 79, ("8 Elite",)),
    Soc("SXR2330P", 79),
    Soc("SM8850", 81, ("8 Elite Gen 5",)),
    Soc("SM8845", 81, ("8 Gen 5",)),
    Soc("SA8797", 81, vtcm_megabytes=16),
    Soc("SAR2230P", 81, vtcm_megabytes=4),
    Soc("SW6100", 81, vtcm_megabytes=4),
)
# Other chips of recent phones. Despite their names, they are not those above, and ExecuTorch 1.5 has no entry for them.
OTHER_CHIPS = {
    "SM8735": ("8s Gen 4",),
    "SM8635": ("8s Gen 3",),
    "SM8250": ("865", "865+", "870"),
    "SM7750": ("7 Gen 4",),
    "SM7675": ("7+ Gen 3",),
    "SM7635": ("7s Gen 3",),
    "SM7550": ("7 Gen 3",),
    "SM7475": ("7+ Gen 2",),
    "SM7450": ("7 Gen 1",),
    "SM7435": ("7s Gen 2",),
    "SM7325": ("778G", "778G+"),
    "SM6650": ("6 Gen 4",),
    "SM6475": ("6 Gen 3",),
    "SM6450": ("6 Gen 1",),
}
# What spec sheets put around a name. An edition "for Galaxy", or a "leading version", is the chip at a higher clock.
BRANDING = re.compile(r"qualcomm|snapdragon|mobile platform|for galaxy|leading version|\b5g\b|[®™]")
# After a model number, "P" marks the chip without its modem, and "-AB" or "-3-AB" a speed bin.
VARIANT = r"p?(-\d)?(-a[a-z])?"
ON_THE_CPU = "drop --soc_model and use -qmode 8da4w, which runs on any phone's CPU"


def plain(name: str) -> str:
    words = BRANDING.sub("", name.lower()).replace("plus", "+")
    return re.sub(r"[\s_-]", "", words)


def is_named(name: str, model: str, marketing: tuple[str, ...]) -> bool:
    by_number = re.fullmatch(plain(model) + VARIANT, BRANDING.sub("", name.lower()).strip())
    return by_number is not None or plain(name) in map(plain, (model, *marketing))


def find_soc(name: str) -> Soc:
    """By model number, as `getprop ro.soc.model` gives it, or by Snapdragon name."""
    for soc in SOCS:
        if is_named(name, soc.model, soc.marketing):
            return soc
    for model, marketing in OTHER_CHIPS.items():
        if is_named(name, model, marketing):
            raise Refusal(
                f"ExecuTorch cannot compile for the HTP of the {model} (Snapdragon {' or '.join(marketing)}).\n"
                f"For this phone, {ON_THE_CPU}."
            )
    known = ", ".join(soc.model for soc in SOCS)
    raise Refusal(f"Unknown SoC {name!r}. ExecuTorch compiles for {known}.\nFor any other chip, {ON_THE_CPU}.")
