"""Prints the devices that JAX finds. It is a process of its own, since one at a time has a TPU."""

import json

import jax

from clanker.devices.probe import Gpus

if __name__ == "__main__":
    devices = jax.local_devices()
    print(json.dumps(vars(Gpus(1, devices[0].device_kind, chips=len(devices)))))
