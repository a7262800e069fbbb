from importlib import metadata

from packaging.requirements import Requirement

REQUIREMENTS = [Requirement(line) for line in metadata.requires("accel-plugins")]


def test_no_extra_replaces_torch_without_saying_so_or_touches_nccl():
    extras = set(metadata.metadata("accel-plugins").get_all("Provides-Extra"))
    vendor_extras = {extra for extra in extras if "-torch-" in extra}
    assert "ipex-torch-2-8" in vendor_extras
    for extra in extras:
        needs = {
            each.name: each for each in REQUIREMENTS if each.marker and each.marker.evaluate({"extra": extra})
        }
        assert not [name for name in needs if "nccl" in name]
        if extra in vendor_extras:
            release = extra.partition("-torch-")[2].replace("-", ".")
            assert [str(each.specifier) for each in needs.values()] == [f"=={release}.*"] * 2
            assert "torch" in needs
        else:
            assert "torch" not in needs
