import array_api_strict
import numpy as np

from sinkspec.backends.driver import Driver


class StrictDriver(Driver):
    name = "array_api_strict"

    def to_array(self, host, dtype=None, device="cpu"):
        return array_api_strict.asarray(np.asarray(host, dtype))

    def to_numpy(self, array):
        return np.from_dlpack(array)


DRIVER = StrictDriver()
