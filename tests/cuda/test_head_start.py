"""Starting the driver early leaves it as it would have been."""

import pytest

from rawkernels.cuda.head_start import head_start


class Driver:
    def __init__(self, **statuses):
        self.statuses, self.calls = {"cuCtxGetCurrent": 3} | statuses, []

    def __getattr__(self, name):
        def call(*arguments):
            self.calls.append(name)
            if name == "cuDevicePrimaryCtxRetain" and name not in self.statuses:
                arguments[0]._obj.value = 1
            return self.statuses.get(name, 0)

        return call


@pytest.mark.parametrize(
    ("statuses", "last"),
    [
        ({}, "cuDevicePrimaryCtxRelease_v2"),
        ({"cuCtxGetCurrent": 0}, "cuCtxGetCurrent"),
        ({"cuInit": 100}, "cuInit"),
        ({"cuDeviceGet": 101}, "cuDeviceGet"),
        ({"cuDevicePrimaryCtxRetain": 2}, "cuDevicePrimaryCtxRetain"),
    ],
)
def test_it_stops_at_a_failure_and_releases_only_what_it_took(statuses, last):
    driver = Driver(**statuses)
    with pytest.raises(ImportError), head_start(driver, 0):
        raise ImportError
    assert driver.calls[-1] == last
