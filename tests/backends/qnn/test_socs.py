"""The names that people give for a phone's chip."""

import pytest

from backends.qnn.socs import SOCS, find_soc
from runtime.system.errors import Refusal

SAME_CHIP = {
    "SM8650-AB": "SM8650",
    "sm8750-3-ab": "SM8750",
    "SM8550P": "SM8550",
    "8 Elite for Galaxy": "SM8750",
    "Qualcomm® Snapdragon® 8 Elite Gen 5 Mobile Platform": "SM8850",
    "Snapdragon 888 Plus 5G": "SM8350",
    "SXR2230P": "SXR2230P",
}


def test_a_bin_or_an_edition_is_the_same_chip():
    assert {name: find_soc(name).model for name in SAME_CHIP} == SAME_CHIP


@pytest.mark.parametrize(
    ("name", "told"),
    [
        ("8s Gen 3", "the SM8635"),
        ("Snapdragon 8s Gen 4", "the SM8735"),
        ("7 Plus Gen 3", "the SM7675"),
        ("SM7675-AB", r"7\+ Gen 3"),
        ("SM86500", "Unknown SoC"),
        ("Dimensity 9400", "Unknown SoC"),
    ],
)
def test_another_chip_is_named_and_sent_to_the_cpu(name, told):
    with pytest.raises(Refusal, match=f"{told}.*\n.*-qmode 8da4w"):
        find_soc(name)


def test_each_chip_has_the_hardware_that_executorch_compiles_for():
    from executorch.backends.qualcomm.serialization.qc_schema import QcomChipset, _soc_info_table

    for soc in SOCS:
        htp = _soc_info_table[QcomChipset[soc.model]].htp_info
        assert (soc.htp, soc.vtcm_megabytes) == (htp.htp_arch, htp.vtcm_size_in_mb)
