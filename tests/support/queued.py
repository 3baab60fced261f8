"""Makes the GPU decide every step that a test takes, as it does with `capturable=True`.

The tests can then go on expecting errors from `step()`, because each queued step is followed by a
wait for its result.
"""

import numpy as np

import pyrift
from pyrift._arrays.libraries import view_of
from pyrift._ffi.native import ffi, lib
from pyrift._optimizer.queued import request_for

CAPTURABLE = "Adam", "AdamW", "SGD", "RMSProp", "Lion", "Adagrad", "AdamWScheduleFree"


def let_the_device_decide(device, monkeypatch):
    on_host = pyrift.Optimizer._step
    tally = device.put(np.zeros(lib.RT_SURVEY_LENGTH + lib.RT_VERDICT_LENGTH))

    def step(optimizer, binding, passed, scale):
        if (
            type(optimizer).__name__ not in CAPTURABLE
            or binding.device.backend != lib.RT_BACKEND_CUDA
        ):
            return on_host(optimizer, binding, passed, scale)
        request, libraries = request_for(passed, scale, None, binding.device)

        def queue():
            optimizer._run(binding, libraries, lib.rt_adam_queue_step, request)

        # An optimizer that is not capturable allocates in its first call. This one writes nothing.
        request.phase = lib.RT_QUEUE_MEASURE
        request.tally = ffi.cast("double*", view_of(tally, "the tally").row[0])
        queue()
        request.phase, request.tally = lib.RT_QUEUE_WHOLE, ffi.NULL
        if optimizer._stream is None and (optimizer.step_count + len(binding.names)) % 2:
            device.capture(queue).replay()
        else:
            with device.never_waiting():
                queue()
        return optimizer._run(binding, (), lib.rt_adam_last_step, optimizer._stats)

    monkeypatch.setattr(pyrift.Optimizer, "_step", step)
