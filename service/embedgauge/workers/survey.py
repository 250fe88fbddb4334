"""Prints, as JSON, the devices that its argument stands for, or why there are none."""

import json
import sys

from embedgauge.engine.devices import resolve_devices
from embedgauge.errors import DeviceError

if __name__ == "__main__":
    try:
        print(json.dumps(resolve_devices(sys.argv[1])))
    except DeviceError as error:
        print(json.dumps(error.detail))
