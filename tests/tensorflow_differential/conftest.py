import os

import pytest

# On some CPUs TensorFlow would swap in oneDNN's kernels, which round QuantizeV2 differently from its own.
os.environ["TF_ENABLE_ONEDNN_OPTS"] = "0"

import tensorflow as tf

v1 = tf.compat.v1


@pytest.fixture(params=["switches", "functional"])
def style(request):
    (v1.disable_control_flow_v2 if request.param == "switches" else v1.enable_control_flow_v2)()
    yield request.param
    v1.enable_control_flow_v2()
