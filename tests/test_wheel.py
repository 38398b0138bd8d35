"""What a wheel holds. `make test-install` also installs one, which needs the network."""

from zipfile import ZipFile

from hatchling.builders.wheel import WheelBuilder

from tests.test_docs import ROOT


def test_the_wheel_holds_every_file_of_the_package(tmp_path):
    (built,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with ZipFile(built) as wheel:
        packed = {name for name in wheel.namelist() if name.startswith("tailgate/")}
    files = [path for path in (ROOT / "src/tailgate").rglob("*") if path.is_file()]
    assert "tailgate/views/templates/report.html" in packed
    assert packed == {str(f.relative_to(ROOT / "src")) for f in files if f.suffix != ".pyc"}
